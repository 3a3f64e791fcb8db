package ingest

import (
	"context"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/tags"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Records is what an Ingester needs of the metadata store.
type Records interface {
	Image(record.ImageID) *record.Image
	Tag(repo, name string) *record.Tag
	Write(...record.Entry)
	Publish(context.Context, ...record.Entry)
	Save()
}

// Replicas reports this peer's replicas to the mesh.
type Replicas interface {
	MarkPresent(record.ImageID)
}

// Ingester writes images to the metadata store. It is safe for concurrent use.
type Ingester struct {
	self     string
	records  Records
	replicas Replicas
	// listingMu adds one listing at a time, so that manifests read concurrently cannot pass the limits together.
	listingMu sync.Mutex
}

// New returns an Ingester for the peer named self.
func New(self string, records Records, replicas Replicas) *Ingester {
	return &Ingester{self: self, records: records, replicas: replicas}
}

// Shared returns an image's record in the metadata store, where other peers see each change at once.
func (in *Ingester) Shared(id record.ImageID) Record { return sharedRecord{in, id} }

type sharedRecord struct {
	ingester *Ingester
	id       record.ImageID
}

func (r sharedRecord) Image() *record.Image { return r.ingester.records.Image(r.id) }

func (r sharedRecord) AddListing(item record.Item, body []byte) error {
	r.ingester.listingMu.Lock()
	defer r.ingester.listingMu.Unlock()
	image := r.Image()
	if image == nil {
		return nil
	}
	update, err := ListingUpdate(image, item, body)
	if err == nil {
		r.ingester.records.Write(record.Entry{Repo: r.id.Repo, Image: update})
	}
	return err
}

// Publish adds an imported image to the mesh as just used.
// If the name has a tag, the tag moves to the image. With stored, this peer also reports its replica.
func (in *Ingester) Publish(ctx context.Context, name ref.Image, image *record.Image, stored bool) {
	now := time.Now()
	id := record.ImageID{Repo: name.Repository.String(), Digest: image.Root.Digest}
	image = image.Merge(in.records.Image(id))
	updates := []record.Entry{{Repo: id.Repo, Image: image.Merge(image.UsedUpdate(now))}}
	if name.Tag != "" {
		before := in.records.Tag(id.Repo, name.Tag).Head()
		head, _ := tags.Observe(before, before, id.Digest, now, in.self)
		updates = append(updates, record.Entry{Repo: id.Repo, Tag: &record.Tag{Name: name.Tag, History: []record.Move{head}}})
	}
	in.records.Publish(ctx, updates...)
	if stored {
		in.replicas.MarkPresent(id)
	}
	in.records.Save()
}
