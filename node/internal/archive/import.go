package archive

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/fetch"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ledger"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/tags"
	"github.com/kuik-mesh/kuik-mesh/oci/layout"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// importing builds the records aside, and publishes them only once every image is whole for a kept platform.
type importing struct {
	Archiver
	entries []layout.Image
	images  []*record.Image
	// manifests are kept until the end, as a later image may list one that has gone by.
	manifests map[digest.Digest][]byte
	budget    int64 // bytes of manifests still allowed
	// received has the function that lets each item be evicted again.
	received map[digest.Digest]func()
}

const (
	maxManifestBytes = 32 << 20
	// busyTimeout is how long an import waits for the peer's own download of a blob that the archive has too.
	busyTimeout  = 30 * time.Second
	busyInterval = 100 * time.Millisecond
)

// Import takes an archive in the order of layout.Write. Its images become public.
func (a Archiver) Import(ctx context.Context, from io.Reader) ([]layout.Image, error) {
	im := &importing{Archiver: a, manifests: map[digest.Digest][]byte{}, budget: maxManifestBytes, received: map[digest.Digest]func(){}}
	defer func() {
		for _, release := range im.received {
			release()
		}
	}()
	err := layout.Stream(from, im.begin, func(d digest.Digest, size int64, content io.Reader) error {
		return im.add(ctx, d, size, content)
	})
	if err != nil {
		return nil, err
	}
	kept := a.Inventory.KeptPlatforms()
	received := func(d digest.Digest) bool { return im.received[d] != nil }
	for i, image := range im.images {
		if !worthKeeping(image, kept, received) {
			return nil, fmt.Errorf("the archive has %s whole for none of this mesh's platforms (%s); save or export it for one of them",
				im.entries[i].Name, strings.Join(kept, ", "))
		}
	}
	for i, image := range im.images {
		im.publish(ctx, im.entries[i], image)
	}
	a.Inventory.Ledger.Save()
	return im.entries, nil
}

func (im *importing) begin(entries []layout.Image) error {
	im.entries = entries
	for _, entry := range entries {
		im.images = append(im.images, &record.Image{Root: record.Item{Digest: entry.Name.Digest, Size: entry.Size, MediaType: entry.MediaType}})
	}
	return nil
}

func merged(image, update *record.Image) *record.Image {
	return record.Merge(record.Entry{Image: image}, record.Entry{Image: update}).Image
}

func (im *importing) add(ctx context.Context, d digest.Digest, size int64, content io.Reader) error {
	for i, image := range im.images {
		item, listed := image.Find(d, true)
		if !listed {
			item, listed = image.Find(d, false)
		}
		if !listed || item.Size != size || im.received[d] != nil {
			continue
		}
		if item.IsManifest() {
			if im.budget -= size; size > manifest.MaxSize || im.budget < 0 {
				return errors.New("the archive's manifests are past the limit; import fewer images at a time")
			}
			body, err := io.ReadAll(content)
			if err != nil {
				return err
			}
			im.manifests[d], content = body, bytes.NewReader(body)
		}
		release, err := im.receive(ctx, fetch.Want{Repo: im.entries[i].Name.Repository, Image: image.Root.Digest, Item: item, Public: true}, content)
		if err != nil {
			return fmt.Errorf("%s: %w", d, err)
		}
		if im.received[d] = release; item.IsManifest() {
			return im.learn()
		}
		return nil
	}
	return nil
}

// receive stores an item. If the peer is downloading it, for a pull or a replica, it first waits for that to end.
func (im *importing) receive(ctx context.Context, want fetch.Want, content io.Reader) (release func(), err error) {
	deadline := time.Now().Add(busyTimeout)
	for {
		release, err = im.Fetcher.Receive(ctx, want, content)
		if !errors.Is(err, store.ErrBusy) {
			return release, err
		}
		if time.Now().After(deadline) {
			return nil, errors.New("the peer is still downloading it; import again when that has ended, or on another peer")
		}
		select {
		case <-time.After(busyInterval):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// learn adds the manifests received so far to every image that lists them.
func (im *importing) learn() error {
	for i := 0; i < len(im.images); i++ {
		for item := range im.images[i].Items() {
			if _, read := im.images[i].Listing(item.Digest); item.IsManifest() && !read && im.manifests[item.Digest] != nil {
				update, err := inventory.Learn(im.images[i], item, im.manifests[item.Digest])
				if err != nil {
					return err
				}
				im.images[i] = merged(im.images[i], update)
				i-- // it may list more that we have
				break
			}
		}
	}
	return nil
}

func (im *importing) publish(ctx context.Context, entry layout.Image, image *record.Image) {
	inv, now := im.Inventory, time.Now()
	id := inventory.ID{Repo: entry.Name.Repository.String(), Digest: image.Root.Digest}
	defer inv.Use(id)()
	// Only what came in the archive is proven, whatever else the store has of what its manifests list.
	for item := range image.Items() {
		if update := image.Proving(item.Digest); update != nil && im.received[item.Digest] != nil {
			image = merged(image, update)
		}
	}
	inv.Ledger.Thorough(ctx, ledger.Query{Repo: id.Repo, Tag: entry.Name.Tag, Digest: id.Digest})
	if old := inv.Ledger.Image(id.Repo, id.Digest); old != nil {
		image = merged(old, image)
	}
	if inv.ExactReplicas() {
		image = merged(image, absences(image))
	}
	image = merged(image, image.Used(now))
	image.Visibility = record.Public
	updates := []record.Entry{{Repo: id.Repo, Image: image}}
	if entry.Name.Tag != "" {
		before := inv.Ledger.Tag(id.Repo, entry.Name.Tag).Head()
		head, _ := tags.Observe(before, before, id.Digest, now, inv.Mesh.Name())
		updates = append(updates, record.Entry{Repo: id.Repo, Tag: &record.Tag{Name: entry.Name.Tag, History: []record.Move{head}}})
	}
	inv.Ledger.Publish(ctx, updates...)
	inv.Claim(id)
}
