package download

import (
	"context"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

const (
	// slotsPerSource bounds the layers that pulls receive at a time, each of which takes up to 1 MiB of buffers.
	slotsPerSource = 24
	// overflowAfter is how long the first in line waits before it starts without a slot, since those that have one may hang.
	overflowAfter = 2 * time.Second
	// rememberedSources bounds the registries that have slots of their own.
	rememberedSources = 64
)

// slots admits the downloads from one registry, or those of what the mesh holds. A slow registry thus delays no others.
type slots struct {
	// first is held by the download that is first in line.
	first, taken chan struct{}
}

func newSlots() *slots {
	return &slots{first: make(chan struct{}, 1), taken: make(chan struct{}, slotsPerSource)}
}

// awaitSlot does not delay small items, or background work, which has limits of its own.
func (e *Engine) awaitSlot(ctx context.Context, want Request) (release func()) {
	if want.Background || want.Item.Size <= store.ChunkSize {
		return func() {}
	}
	source := want.Repo.Registry
	if len(want.Holders) > 0 {
		source = ""
	}
	e.mu.Lock()
	s, found := e.slots.Get(source)
	if !found {
		s = newSlots()
		e.slots.Add(source, s)
	}
	e.mu.Unlock()
	return s.take(ctx)
}

func (s *slots) take(ctx context.Context) (release func()) {
	select {
	case s.first <- struct{}{}:
		defer func() { <-s.first }()
	case <-ctx.Done():
		return func() {}
	}
	select {
	case s.taken <- struct{}{}:
		return func() { <-s.taken }
	case <-time.After(overflowAfter):
	case <-ctx.Done():
	}
	return func() {}
}
