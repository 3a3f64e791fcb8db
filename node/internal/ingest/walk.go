// Package ingest turns an image's manifests into its record and its stored blobs.
//
// Walk is the one traversal from a manifest to its content, whether that comes from a registry, containerd
// or another cluster. It writes either to the image's shared record or to a Draft, which is published once complete.
package ingest

import (
	"context"
	"errors"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

// Source provides an image's content. An item that it returns ErrSkip for is left out.
type Source interface {
	// ReadManifest returns a manifest that matches its digest.
	ReadManifest(ctx context.Context, image *record.Image, item record.Item) ([]byte, error)
	// Store makes sure that the blob store has an item.
	Store(ctx context.Context, image *record.Image, item record.Item) error
}

// Record is the record that a walk extends.
type Record interface {
	// Image returns the record's current version, or nil if it has been removed.
	Image() *record.Image
	AddListing(item record.Item, manifest []byte) error
}

// ErrSkip tells Walk that the source lacks an item, and that this is no failure.
var ErrSkip = errors.New("the source does not have it")

var errRecordGone = errors.New("its record is gone")

// Selector picks the items to store, each manifest before its content. known is false while some of those manifests are unread.
type Selector func(*record.Image) (items []record.Item, known bool)

// Platforms selects what nodes of these platforms need.
func Platforms(platforms ...string) Selector {
	return func(image *record.Image) ([]record.Item, bool) { return image.Required(platforms...) }
}

// Walk reads the selected manifests, one level of nesting after another, and then stores all
// selected items. It works on at most concurrency items at a time, and stops at the first failure.
func Walk(ctx context.Context, to Record, from Source, selector Selector, concurrency int) error {
	requested := map[digest.Digest]bool{}
	// AddListing bounds the levels.
	for {
		image := to.Image()
		if image == nil {
			return errRecordGone
		}
		items, known := selector(image)
		var unread []record.Item
		for _, item := range items {
			if _, read := image.Listing(item.Digest); !known && item.IsManifest() && !read && !requested[item.Digest] {
				requested[item.Digest] = true
				unread = append(unread, item)
			}
		}
		if len(unread) == 0 {
			return forEach(ctx, items, concurrency, func(ctx context.Context, item record.Item) error { return from.Store(ctx, image, item) })
		}
		err := forEach(ctx, unread, concurrency, func(ctx context.Context, item record.Item) error {
			body, err := from.ReadManifest(ctx, image, item)
			if err != nil {
				return err
			}
			return to.AddListing(item, body)
		})
		if err != nil {
			return err
		}
	}
}

func forEach(ctx context.Context, items []record.Item, concurrency int, do func(context.Context, record.Item) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(concurrency)
	for _, item := range items {
		group.Go(func() error {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			if err := do(ctx, item); !errors.Is(err, ErrSkip) {
				return err
			}
			return nil
		})
	}
	return group.Wait()
}
