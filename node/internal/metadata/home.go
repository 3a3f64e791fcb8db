package metadata

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// checkLifetime is how long a shard owner answers a query on the strength of one check with the other owners.
	// What is published meanwhile reaches it anyway, unless it is cut off from the owner that relays that.
	checkLifetime = time.Second
	maxChecks     = 1024
)

// In a large mesh a peer reads and publishes through its home owner. A rollout
// then costs each shard owner a connection from a fifth of the peers, and not from all.
type (
	readRequest struct {
		Query Query    `cbor:"1,keyasint"`
		Have  []uint64 `cbor:"2,keyasint,omitempty"`
		Reach reach    `cbor:"3,keyasint,omitempty"`
	}
	readReply struct {
		Entries       []record.Entry `cbor:"1,keyasint,omitempty"`
		Authoritative bool           `cbor:"2,keyasint,omitempty"`
	}
)

// reach is whom a shard owner asks before it answers a read. The values are part of the peer protocol.
type reach uint8

const (
	reachOwners        reach = iota // as for Refresh
	reachAuthoritative              // as for RefreshOrSearch
	reachAll                        // as for Search
)

// check is one lookup that a shard owner makes for all the peers that send it the same query.
type check struct {
	done chan struct{}
	// The Store's mutex guards the rest, which is set before done is closed.
	authoritative bool
	expires       time.Time
}

func (c *check) expired(now time.Time) bool { return !c.expires.IsZero() && now.After(c.expires) }

// delegatesFor returns the owners to try, in order, if this peer should deal with only one of the repository's owners.
func (s *Store) delegatesFor(repo string, view *mesh.View) (_ []string, delegates bool) {
	if repo == pinShard || !usesHomeOwners(view) {
		return nil, false
	}
	owners := s.owners(repo, view)
	return ownersFor(s.mesh.Name(), owners, view), !slices.Contains(owners, s.mesh.Name())
}

// read merges what the first of the owners that answers has.
func (s *Store) read(ctx context.Context, owners []string, q Query, reach reach) (authoritative, reached bool) {
	request := readRequest{Query: q, Have: hashesOf(s.matching(q), record.SchemaSamples), Reach: reach}
	reply, reached := callHedged(ctx, s, owners, s.calls.read, s.peerTimeout, request)
	s.Receive(reply.Entries...)
	return reply.Authoritative, reached
}

// searchThroughOwner has the home owner search, and asks it again until it has finished. If it does not, this peer searches.
func (s *Store) searchThroughOwner(ctx context.Context, owners []string, q Query, reach reach) {
	finished, reached := false, true
	for deadline := time.Now().Add(searchTimeout + 2*s.peerTimeout); reached && !finished && time.Now().Before(deadline); {
		finished, reached = s.read(ctx, owners, q, reach)
	}
	if !finished {
		s.askAll(ctx, q)
	}
}

func (s *Store) handleRead(ctx context.Context, from mesh.Member, request readRequest) (readReply, error) {
	c := s.startCheck(request.Query, request.Reach)
	if c == nil {
		return readReply{}, mesh.ErrBusy
	}
	var reply readReply
	select {
	case <-c.done:
		reply.Authoritative = c.authoritative
	case <-time.After(s.peerTimeout / 4): // before the caller turns to another owner
	case <-ctx.Done():
	}
	found := s.matching(request.Query)
	if request.Reach != reachAll {
		found = withoutOlderImages(found, request.Query, s.mesh.View())
	}
	reply.Entries = missingFrom(request.Have, found, schemaWith(from))
	return reply, nil
}

// startCheck returns the check that is under way or fresh, or starts one. It returns nil if there are too many.
func (s *Store) startCheck(q Query, reach reach) *check {
	key := fmt.Sprintf("%q %d", q, reach)
	now := time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.checks[key]; c != nil && !c.expired(now) {
		return c
	}
	maps.DeleteFunc(s.checks, func(_ string, c *check) bool { return c.expired(now) })
	if s.closed || len(s.checks) >= maxChecks {
		return nil
	}
	c := &check{done: make(chan struct{})}
	s.checks[key] = c
	s.workers.Go(func() {
		defer close(c.done)
		authoritative := true
		switch reach {
		case reachOwners:
			authoritative = s.askOwners(s.ctx, q)
		case reachAuthoritative:
			s.askOwnersOrAll(s.ctx, q)
		default:
			s.askAll(s.ctx, q)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		c.authoritative = authoritative
		c.expires = time.Now().Add(checkLifetime)
	})
	return c
}

// withoutOlderImages drops the images of a tag's history that are older than the newest one which the mesh can serve.
// A caller that cannot use that one searches, which returns them all.
func withoutOlderImages(found []*hashedEntry, q Query, view *mesh.View) []*hashedEntry {
	at := slices.IndexFunc(found, func(hashed *hashedEntry) bool { return hashed.entry.Tag != nil && hashed.entry.Tag.Name == q.Tag })
	if at < 0 {
		return found
	}
	isLiveHolder := func(status record.ReplicaStatus) bool { return status.CoversAny() && view.Member(status.Peer).Live() }
	foundServable := false
	for _, move := range found[at].entry.Tag.History {
		isImage := func(hashed *hashedEntry) bool {
			return hashed.entry.Image != nil && hashed.entry.Image.Root.Digest == move.Digest
		}
		// An image that the query selects in another way too is there twice, and stays once.
		switch i := slices.IndexFunc(found, isImage); {
		case i < 0:
		case foundServable:
			found = slices.Delete(found, i, i+1)
		default:
			image := found[i].entry.Image
			foundServable = !image.Tombstoned() && slices.ContainsFunc(image.Replicas, isLiveHolder)
		}
	}
	return found
}

// handleRelay publishes updates for a peer whose home owner this is.
func (s *Store) handleRelay(ctx context.Context, _ mesh.Member, updates []record.Entry) (struct{}, error) {
	changes := s.merge(updates)
	// In a rollout, each peer that finds the same news reports it with its own time.
	if slices.ContainsFunc(changes, applied.mustBeSeenAtOnce) {
		s.publishToOwners(ctx, changes)
	} else {
		s.spread(changes)
	}
	return struct{}{}, nil
}

// callHedged calls the first peer, and returns the first reply. It calls the next when one fails or has taken half
// the timeout, and all the rest a little later. A slow call runs on, so that its peer becomes suspect.
func callHedged[Request, Reply any](
	ctx context.Context, s *Store, peers []string, method mesh.Method[Request, Reply], timeout time.Duration, request Request,
) (_ Reply, reached bool) {
	type outcome struct {
		reply Reply
		err   error
	}
	outcomes := make(chan outcome, len(peers))
	started, pending := 0, 0
	start := func(count int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		for ; count > 0 && started < len(peers) && !s.closed; count-- {
			peer := peers[started]
			started++
			pending++
			s.workers.Go(func() {
				reply, err := mesh.Call(s.ctx, s.mesh, peer, method, request)
				outcomes <- outcome{reply, err}
			})
		}
	}
	second := time.After(timeout / 2)
	rest := time.After(timeout * 3 / 4)
	for start(1); pending > 0 && ctx.Err() == nil; {
		select {
		case got := <-outcomes:
			if got.err == nil {
				return got.reply, true
			}
			pending--
			start(1)
		case <-second:
			start(1)
		case <-rest:
			start(len(peers))
		case <-ctx.Done():
		}
	}
	var none Reply
	return none, false
}
