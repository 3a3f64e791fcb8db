// Package coalesce lets the peers that resolve one name with one credential at the same time send one request upstream.
//
// A caller joins a batch on the peer that coordinates the repository's requests. The first to join is the batch's leader: it sends the request
// and reports the answer, and the others wait for that. A batch takes no more callers once its leader has been told to begin, so the
// request begins after every caller's own, whatever the clocks say. Only a success is shared. In any other case,
// and whenever the wait is long, a caller asks upstream itself.
package coalesce

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// MinPeers is the size of mesh from which requests are shared. In a smaller one that would spare upstream little, and it has
	// a cost: the first caller begins to download before the others, whose calls to it then queue behind its layers.
	MinPeers = 16
	// HedgeDelay is how long a caller waits before it also asks upstream itself.
	// It is half of the time after which the mesh answers in upstream's place.
	HedgeDelay = time.Second
	// maxCoordinators is how many peers are considered. A caller goes on to the next when one is full.
	maxCoordinators = 5
	// maxCalls bounds this peer's calls under way. Past it, callers ask upstream themselves.
	maxCalls = 512
)

// Question is what callers must have in common to share an answer.
type Question struct {
	Repo ref.Repository
	// Reference is a tag or a digest.
	Reference string
	// Route describes the hosts that this peer would ask. It holds no secret.
	Route string
	// CredentialHash returns a slow hash of the credential, or nothing for an anonymous request.
	CredentialHash func() string
	// Hashed is set if CredentialHash returns at once. Otherwise it is called only if others are asking about the same name.
	Hashed bool
}

// SendFunc asks upstream. forOthers is set if other callers will rely on the response.
type SendFunc func(ctx context.Context, forOthers bool) (upstream.Resolved, error)

// Coalescer is safe for concurrent use.
type Coalescer struct {
	mesh     *mesh.Mesh
	join     mesh.Method[joinRequest, joinReply]
	report   mesh.Method[report, struct{}]
	batches  *batches
	minPeers int

	// Calls outlive the requests that they were made for. These fields own them.
	mu      sync.Mutex
	calls   int
	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
}

// New registers the calls, and returns a Coalescer that must be closed. Its own callers share nothing while fewer than minPeers are live.
func New(m *mesh.Mesh, peerTimeout time.Duration, minPeers int) *Coalescer {
	c := &Coalescer{
		mesh:     m,
		join:     mesh.Method[joinRequest, joinReply]{Name: "tags.join", Patience: batchLifetime + peerTimeout, Datagrams: true},
		report:   mesh.Method[report, struct{}]{Name: "tags.report", Patience: peerTimeout, Datagrams: true},
		batches:  newBatches(),
		minPeers: minPeers,
	}
	c.ctx, c.stop = context.WithCancel(context.Background())
	mesh.Handle(m, c.join, func(ctx context.Context, _ mesh.Member, request joinRequest) (joinReply, error) {
		return c.batches.join(ctx, request), nil
	})
	mesh.Handle(m, c.report, func(_ context.Context, _ mesh.Member, r report) (struct{}, error) {
		c.batches.finish(r.Batch, r.Answer)
		return struct{}{}, nil
	})
	return c
}

// Close cancels the calls under way, and waits for them.
func (c *Coalescer) Close() {
	c.mu.Lock()
	c.stop()
	c.mu.Unlock()
	c.workers.Wait()
}

// role is a coordinator's reply to a caller. The zero value leaves the caller to ask upstream for itself alone.
type role struct {
	coordinator string
	reply       joinReply
}

// overtakenError cancels a caller's own request, because the shared answer has come first.
type overtakenError struct{ answer *answer }

func (overtakenError) Error() string { return "another peer's request was answered first" }

// Resolve returns the result of send, or that of an equal request which began after Resolve was called. A shared result has no Body.
func (c *Coalescer) Resolve(ctx context.Context, q Question, send SendFunc) (_ upstream.Resolved, shared bool, _ error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	mine := c.awaitRole(ctx, q, func(late *answer) { cancel(overtakenError{late}) })
	if mine.reply.Answer != nil {
		return mine.reply.Answer.resolved(), true, nil
	}
	resolved, err := send(ctx, mine.reply.HasWaiters)
	if overtaken, is := errors.AsType[overtakenError](context.Cause(ctx)); is && err != nil {
		return overtaken.answer.resolved(), true, nil
	}
	if err != nil {
		c.finish(mine, nil)
	} else {
		c.finish(mine, &answer{Digest: resolved.Digest, Size: resolved.Size, MediaType: resolved.MediaType})
	}
	return resolved, false, err
}

// awaitRole waits for no longer than HedgeDelay. An answer that comes after that goes to onLate.
func (c *Coalescer) awaitRole(ctx context.Context, q Question, onLate func(*answer)) role {
	if len(c.mesh.View().Live) < c.minPeers {
		return role{}
	}
	roles := make(chan role)
	abandoned := make(chan struct{})
	defer close(abandoned)
	// The call is not cancelled with ctx, so that a coordinator that hangs becomes suspect and delays no later pull.
	started := c.start(func(ctx context.Context) {
		mine := c.requestRole(ctx, q)
		select {
		case roles <- mine:
		case <-abandoned:
			// The caller's request may have begun before others joined its batch, so they get nothing from it.
			c.finish(mine, nil)
			if mine.reply.Answer != nil {
				onLate(mine.reply.Answer)
			}
		}
	})
	if !started {
		return role{}
	}
	select {
	case mine := <-roles:
		return mine
	case <-time.After(HedgeDelay):
	case <-ctx.Done():
	}
	return role{}
}

func (c *Coalescer) requestRole(ctx context.Context, q Question) role {
	request := joinRequest{Subject: subjectOf(q), Unhashed: !q.Hashed}
	if q.Hashed {
		request.CredentialHash = q.CredentialHash()
	}
	view := c.mesh.View()
	for _, coordinator := range Coordinators(q.Repo.String(), view.Live) {
		if member := view.Member(coordinator); !member.Responsive() || !member.Capabilities.Has(capability.Coalescing) {
			continue
		}
		reply, err := mesh.Call(ctx, c.mesh, coordinator, c.join, request)
		if err == nil && reply.NeedsHash {
			request = joinRequest{Subject: request.Subject, CredentialHash: q.CredentialHash()}
			reply, err = mesh.Call(ctx, c.mesh, coordinator, c.join, request)
		}
		if err != nil || reply.Answer != nil && !reply.Answer.validFor(q.Reference) {
			break
		}
		if !reply.Full {
			return role{coordinator, reply}
		}
	}
	return role{}
}

// Coordinators returns the peers that a repository's callers turn to, in order. They are
// not its shard owners, which have their own calls from each peer of a rollout to serve.
func Coordinators(repo string, live []string) []string {
	return rank.First("requests for "+repo, live, maxCoordinators)
}

func subjectOf(q Question) subject {
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %q", q.Repo.String(), q.Reference, q.Route))
}

// finish reports in the background, if the caller is a leader. got is nil for a failure.
func (c *Coalescer) finish(mine role, got *answer) {
	if mine.reply.Batch == 0 {
		return
	}
	c.start(func(ctx context.Context) {
		_, _ = mesh.Call(ctx, c.mesh, mine.coordinator, c.report, report{Batch: mine.reply.Batch, Answer: got}) // the batch also expires
	})
}

func (c *Coalescer) start(work func(context.Context)) (started bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil || c.calls >= maxCalls {
		return false
	}
	c.calls++
	c.workers.Go(func() {
		work(c.ctx)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.calls--
	})
	return true
}
