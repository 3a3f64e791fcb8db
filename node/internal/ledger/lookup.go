package ledger

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	bulkPatience = 5 * time.Second
	// searchPatience is for a pull that would otherwise fail, or get an older image.
	searchPatience = time.Second
	searchWidth    = 32
	// introPatience is how long a peer that has just started waits to meet the others before it trusts its own records.
	introPatience = 2 * time.Second
	// keeperApprenticeship is how long a new keeper may still be catching up.
	keeperApprenticeship = time.Minute
	maxListing           = 8
)

// Query names the records that one request needs. A repository's grants come with every answer.
type Query struct {
	// Repo is empty to ask for all pin sets.
	Repo string `cbor:"Repo"`
	// Tag brings the tag and the images it has pointed at.
	Tag string `cbor:"Tag,omitempty"`
	// Digest brings the images that list it.
	Digest digest.Digest `cbor:"Digest,omitempty"`
	// Keys brings just these entries.
	Keys []record.Key `cbor:"Keys,omitempty"`
}

type lookup struct {
	Query Query `cbor:"Query"`
	// Have are the hashes of what the asker already has.
	Have []uint64 `cbor:"Have"`
}

type calls struct {
	lookup, search mesh.Method[lookup, []record.Entry]
	publish, push  mesh.Method[[]record.Entry, struct{}]
	summary        mesh.Method[summaryRequest, summaryReply]
	difference     mesh.Method[differenceRequest, differenceReply]
}

func (l *Ledger) register(patience time.Duration) {
	c := &l.calls
	c.lookup = mesh.Method[lookup, []record.Entry]{Name: "records.lookup", Patience: patience}
	c.search = mesh.Method[lookup, []record.Entry]{Name: c.lookup.Name, Patience: max(patience, searchPatience)}
	c.publish = mesh.Method[[]record.Entry, struct{}]{Name: "records.push", Patience: patience}
	c.push = mesh.Method[[]record.Entry, struct{}]{Name: c.publish.Name, Patience: bulkPatience}
	c.summary = mesh.Method[summaryRequest, summaryReply]{Name: "records.summary", Patience: 2 * time.Second}
	c.difference = mesh.Method[differenceRequest, differenceReply]{Name: "records.difference", Patience: bulkPatience}
	mesh.Handle(l.mesh, c.lookup, func(_ context.Context, from mesh.Member, request lookup) ([]record.Entry, error) {
		var reply []record.Entry
		slices.Sort(request.Have)
		for _, s := range l.matching(request.Query) {
			if _, have := slices.BinarySearch(request.Have, s.hashes[schemaWith(from)]); !have {
				reply = append(reply, s.Entry)
			}
		}
		return reply, nil
	})
	mesh.Handle(l.mesh, c.push, func(_ context.Context, _ mesh.Member, entries []record.Entry) (struct{}, error) {
		l.Receive(entries...)
		return struct{}{}, nil
	})
	mesh.Handle(l.mesh, c.summary, l.answerSummary)
	mesh.Handle(l.mesh, c.difference, l.answerDifference)
}

// Receive merges entries that came from another peer.
func (l *Ledger) Receive(entries ...record.Entry) {
	for _, e := range l.merge(entries) {
		// Every peer needs the pins, and in a large mesh their writer has told only a few.
		if e.Pins != nil && len(l.mesh.View().Live) > maxPushes {
			l.push(e)
		}
	}
}

func (l *Ledger) matching(q Query) []*stored {
	l.mu.Lock()
	defer l.mu.Unlock()
	repo := l.repos[q.Repo]
	if repo == nil {
		return nil
	}
	if q.Repo == "" {
		return slices.Collect(maps.Values(repo.entries))
	}
	ids := []entryID{{record.KindGrants, ""}}
	for _, key := range q.Keys {
		ids = append(ids, entryID{key.Kind, key.ID})
	}
	if tag := repo.entries[entryID{record.KindTag, q.Tag}]; tag != nil {
		ids = append(ids, entryID{record.KindTag, q.Tag})
		for _, move := range tag.Tag.History {
			ids = append(ids, entryID{record.KindImage, move.Digest.String()})
		}
	}
	if q.Digest != "" {
		for _, image := range fewOf(l.listing(q.Repo, q.Digest)) {
			ids = append(ids, entryID{record.KindImage, image.Root.Digest.String()})
		}
	}
	var found []*stored
	for _, id := range ids {
		if s := repo.entries[id]; s != nil {
			found = append(found, s)
		}
	}
	return found
}

// fewOf bounds the answer for a layer that many images share, keeping a public one if there is any.
func fewOf(images []*record.Image) []*record.Image {
	public := slices.IndexFunc(images, func(i *record.Image) bool { return i.Visibility == record.Public })
	if public >= maxListing {
		images[maxListing-1] = images[public]
	}
	return images[:min(len(images), maxListing)]
}

// Refresh merges what the keepers know. It is not sure if most of them did not
// answer, or if they may be too new to have been told everything.
func (l *Ledger) Refresh(ctx context.Context, q Query) (sure bool) {
	l.awaitIntroduction(ctx)
	view := l.mesh.View()
	keepers := keepersOf(q.Repo, view)
	return 2*l.ask(ctx, l.calls.lookup, q, responsive(view, keepers)) > len(keepers) && seasoned(view, keepers)
}

func seasoned(view *mesh.View, keepers []string) bool {
	newcomer := func(name string) bool { return time.Since(view.Member(name).Since) < keeperApprenticeship }
	return len(keepers) == len(view.Live) || !slices.ContainsFunc(keepers, newcomer)
}

// Thorough is Refresh when that is sure, and Search otherwise.
func (l *Ledger) Thorough(ctx context.Context, q Query) {
	l.awaitIntroduction(ctx)
	if view := l.mesh.View(); !seasoned(view, keepersOf(q.Repo, view)) || !l.Refresh(ctx, q) {
		l.Search(ctx, q)
	}
}

// Search is Refresh for when the keepers may be new or gone: it also asks those who
// were keepers before others joined, and the peers that have announced the repository.
func (l *Ledger) Search(ctx context.Context, q Query) {
	view := l.mesh.View()
	peers := responsive(view, rank.First(q.Repo, view.Live, searchWidth))
	if len(view.Live) > searchWidth {
		lookup, cancel := context.WithTimeout(ctx, searchPatience)
		defer cancel()
		l.mesh.Find(lookup, q.Repo, func(m mesh.Member) bool {
			if !slices.Contains(peers, m.Name) {
				peers = append(peers, m.Name)
			}
			return len(peers) < searchWidth+maxListing
		})
	}
	l.ask(ctx, l.calls.lookup, q, peers)
}

// Announce lets Search find this peer for a repository, in a mesh too large to ask everybody.
func (l *Ledger) Announce(repo string) {
	if len(l.mesh.View().Live) > searchWidth/2 {
		l.mesh.Announce(repo)
	}
}

// AskSuspects is the last resort of Search: peers that did not answer a moment ago.
func (l *Ledger) AskSuspects(ctx context.Context, q Query) {
	view := l.mesh.View()
	l.ask(ctx, l.calls.search, q, slices.DeleteFunc(rank.First(q.Repo, view.Live, searchWidth), func(name string) bool {
		return view.Member(name).Responsive()
	}))
}

func responsive(view *mesh.View, names []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !view.Member(name).Responsive() })
}

// ask returns how many answered, this peer included.
func (l *Ledger) ask(ctx context.Context, method mesh.Method[lookup, []record.Entry], q Query, peers []string) int {
	have, view := l.matching(q), l.mesh.View()
	return len(l.each(peers, func(peer string) error {
		request := lookup{Query: q}
		schema := schemaWith(view.Member(peer))
		for _, s := range have {
			request.Have = append(request.Have, s.hashes[schema])
		}
		entries, err := mesh.Call(ctx, l.mesh, peer, method, request)
		l.Receive(entries...)
		return err
	}))
}

// each calls other peers side by side, and returns those for which it worked. This peer always counts.
func (l *Ledger) each(peers []string, call func(peer string) error) []string {
	worked := make([]string, len(peers))
	var calling sync.WaitGroup
	for i, peer := range peers {
		calling.Go(func() {
			if peer == l.mesh.Name() || call(peer) == nil {
				worked[i] = peer
			}
		})
	}
	calling.Wait()
	return slices.DeleteFunc(worked, func(peer string) bool { return peer == "" })
}

// RefreshPins brings the pin sets up to date with their keepers, and reports whether most of those answered.
func (l *Ledger) RefreshPins(ctx context.Context) bool {
	l.awaitIntroduction(ctx)
	view := l.mesh.View()
	keepers := keepersOf("", view)
	return 2*l.ask(ctx, l.calls.search, Query{}, responsive(view, keepers)) > len(keepers)
}

func (l *Ledger) awaitIntroduction(ctx context.Context) {
	select {
	case <-l.mesh.Introduced():
	case <-time.After(introPatience):
	case <-ctx.Done():
	}
}
