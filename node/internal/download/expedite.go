package download

import (
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

// expedited is the blobs whose background transfers do not yield. The zero value is empty, and it is safe for concurrent use.
type expedited struct {
	mu      sync.Mutex
	byImage map[record.ImageID][]record.Item
	// images counts those that list each blob.
	images map[digest.Digest]int
}

// Expedite names the items of an image whose background transfers, in either direction, do not yield to pulls. They stay under
// the cap, and other background traffic yields to them. It replaces the image's earlier items, and applies to transfers under way.
func (e *Engine) Expedite(image record.ImageID, items []record.Item) {
	e.pacer.expedited.set(image, items)
}

func (x *expedited) set(image record.ImageID, items []record.Item) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, item := range x.byImage[image] {
		x.images[item.Digest]--
		if x.images[item.Digest] == 0 {
			delete(x.images, item.Digest)
		}
	}
	delete(x.byImage, image)
	if len(items) == 0 {
		return
	}
	if x.byImage == nil {
		x.byImage = map[record.ImageID][]record.Item{}
		x.images = map[digest.Digest]int{}
	}
	x.byImage[image] = items
	for _, item := range items {
		x.images[item.Digest]++
	}
}

func (x *expedited) has(blob digest.Digest) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.images[blob] > 0
}
