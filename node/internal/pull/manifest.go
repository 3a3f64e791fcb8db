package pull

import (
	"context"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/manifestpool"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/resolve"
)

// slotTimeout is how long a caller may take to read a large manifest from memory, where others may need the room.
const slotTimeout = 10 * time.Second

// readManifest reads a manifest into memory, and adds what it lists to the image's record.
func (b *Backend) readManifest(ctx context.Context, p *pull, content resolve.Content) ([]byte, metrics.Source, error) {
	request := b.cfg.Fetcher.NewRequest(p.name.Repository, content.Image, content.Item, p.credentials)
	body, source, err := b.cfg.Fetcher.ReadManifest(ctx, request)
	if err != nil {
		return nil, "", err
	}
	return body, source, b.cfg.Ingester.Shared(p.id).AddListing(content.Item, body)
}

// openLargeManifest reads from the blob store, so that a slow caller holds no copy. If the manifest cannot be stored, its
// callers share one copy in memory.
func (b *Backend) openLargeManifest(ctx context.Context, p *pull, content resolve.Content) (io.ReadCloser, error) {
	if stored, found := b.storedManifest(p, content); found {
		return stored.Open(ctx, 0, stored.Size())
	}
	slot, err := b.largeManifests.Acquire(ctx, p.name.Repository, content.Item)
	if err != nil {
		return nil, err
	}
	err = b.fillSlot(ctx, p, content, slot)
	body, source := slot.Body, slot.Source
	slot.EndTurn()
	if err != nil {
		slot.Release()
		return nil, err
	}
	p.count(source, len(body))
	if stored, found := b.storedManifest(p, content); found {
		slot.Release()
		stored.count = nil // it is counted by where it came from
		return stored.Open(ctx, 0, stored.Size())
	}
	return newSlotReader(slot, body), nil
}

// fillSlot needs the slot's turn.
func (b *Backend) fillSlot(ctx context.Context, p *pull, content resolve.Content, slot *manifestpool.Slot) error {
	if slot.Body != nil { // it may have been read for another image
		return b.cfg.Ingester.Shared(p.id).AddListing(content.Item, slot.Body)
	}
	body, source, err := b.readManifest(ctx, p, content)
	if err == nil {
		slot.Body = body
		slot.Source = source
	}
	return err
}

// storedManifest finds a manifest that is in the blob store, and whose listing is in the image's record.
func (b *Backend) storedManifest(p *pull, content resolve.Content) (_ blob, found bool) {
	image := b.cfg.Records.Image(p.id)
	if image == nil {
		return blob{}, false
	}
	item, listed := image.Find(content.Item.Digest, true)
	if !listed || item.Size != content.Item.Size || !hasListing(image, item) || !b.cfg.Replicas.Has(item) {
		return blob{}, false
	}
	request := b.cfg.Fetcher.NewRequest(p.name.Repository, image, item, p.credentials)
	return blob{fetcher: b.cfg.Fetcher, request: request, pull: p, count: p.count}, true
}

func hasListing(image *record.Image, item record.Item) bool {
	_, found := image.Listing(item.Digest)
	return found
}

// slotReader reads a manifest in memory, and releases its slot at Close or after slotTimeout.
type slotReader struct {
	timeout *time.Timer

	mu     sync.Mutex
	slot   *manifestpool.Slot // nil once released
	unread []byte
}

func newSlotReader(slot *manifestpool.Slot, body []byte) *slotReader {
	r := &slotReader{slot: slot, unread: body}
	r.timeout = time.AfterFunc(slotTimeout, r.release)
	return r
}

func (r *slotReader) Read(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.slot == nil:
		return 0, fmt.Errorf("this peer cannot store the manifest, and the caller has not read it within %s", slotTimeout)
	case len(r.unread) == 0:
		return 0, io.EOF
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

func (r *slotReader) Close() error {
	r.timeout.Stop()
	r.release()
	return nil
}

func (r *slotReader) release() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.slot != nil {
		r.slot.Release()
		r.slot = nil
		r.unread = nil
	}
}
