package fetch

import (
	"context"
	"errors"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	// A parent that has more bytes and does not send them is left after this long. Background copies are paced, so they wait longer.
	withheldFor           = 3 * time.Second
	withheldForBackground = 30 * time.Second
)

var errSilent = errors.New("it stopped sending")

// progress is how much of an item a peer has.
type progress struct {
	Found     bool  `cbor:"Found"`
	Complete  bool  `cbor:"Complete"`
	Available int64 `cbor:"Available"`
}

func (f *Fetcher) answerProgress(_ context.Context, _ mesh.Member, key coordinator.Key) (progress, error) {
	// In this order, a download that finishes meanwhile is found in the store.
	if d := f.running(key); d != nil {
		select {
		case <-d.feed.flowing.Done():
			return progress{Found: true, Available: d.writer.Available()}, nil
		default:
			return progress{Found: true}, nil
		}
	}
	stored, err := f.Store.Open(digest.Digest(key.Digest))
	if err != nil {
		return progress{}, nil //nolint:nilerr // not having it is an answer
	}
	defer stored.Close()
	return progress{Found: true, Complete: true, Available: stored.Size()}, nil
}

// Received is how much of an item is in the store or on its way there.
func (f *Fetcher) Received(repo ref.Repository, item record.Item) int64 {
	if d := f.running(Request{Repo: repo, Item: item}.key()); d != nil {
		return d.feed.offset.Load()
	} else if f.Store.Has(item.Digest, item.Size) {
		return item.Size
	}
	return 0
}

func (f *Fetcher) running(key coordinator.Key) *download {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.downloads[key]
}

// watch ends a transfer whose parent has died or hangs. Silence alone does not
// tell: the parent may be waiting for its own source, and then so should we.
func (fd *feed) watch(s *source, background bool) {
	var hurried <-chan struct{}
	limit := withheldFor
	if background {
		hurried, limit = fd.urgent.Done(), withheldForBackground
	}
	ticker := time.NewTicker(pacing.AskAfter / 2)
	defer ticker.Stop()
	var withheldSince, askedAt time.Time
	for {
		select {
		case <-s.ctx.Done():
			return
		case <-hurried:
			fd.moveTo(s, s.peer) // ask again, this time unpaced
			return
		case <-ticker.C:
		}
		since := fd.blockedSince.Load()
		waited := time.Since(time.Unix(0, since))
		if since == 0 || waited < pacing.AskAfter {
			withheldSince = time.Time{}
			continue
		}
		if time.Since(askedAt) < pacing.AskAfter {
			continue
		}
		askedAt = time.Now()
		parent, err := mesh.Call(s.ctx, fd.Mesh, s.peer, fd.progress, fd.want.key())
		if fd.blockedSince.Load() != since {
			continue
		}
		if parent.Available <= fd.offset.Load() {
			withheldSince = time.Time{}
		} else if withheldSince.IsZero() {
			withheldSince = time.Now()
		}
		if err != nil || !parent.Found || waited > pacing.StarvedFor || !withheldSince.IsZero() && time.Since(withheldSince) > limit {
			s.cancel(errSilent)
			return
		}
	}
}

func (fd *feed) moveTo(s *source, parent string) {
	fd.mu.Lock()
	fd.next = parent
	fd.mu.Unlock()
	s.cancel(errMoved)
}

// reportRegularly keeps the coordinator's picture current, rebuilds it in a new
// coordinator, and follows its advice to move.
func (fd *feed) reportRegularly(s *source) {
	state := wave.Following
	if s.peer == "" {
		state = wave.Leading
	}
	for next := pacing.FirstReportAfter; ; {
		select {
		case <-s.ctx.Done():
			return
		case <-time.After(next):
		}
		advice, err := fd.report(s.ctx, state)
		if err != nil || s.ctx.Err() != nil {
			continue
		}
		next = max(advice.Next, pacing.FirstReportAfter)
		switch {
		case fd.offset.Load() == fd.want.Item.Size:
		case advice.Lease && s.peer != "":
			s.cancel(errMoved) // it asks for a source, and gets the lease
		case advice.Parent != "":
			fd.place(advice.Ticket, false)
			if advice.Parent != s.peer {
				fd.moveTo(s, advice.Parent)
			}
		}
	}
}
