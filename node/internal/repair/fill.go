package repair

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"time"

	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/node/internal/fetch"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

var errRecordGone = errors.New("its record is gone")

// selection picks the items to fetch from an image's current record. known is false while some of its manifests have not been read.
type selection func(*record.Image) (items []record.Item, known bool)

func platformItems(platform string) selection {
	return func(image *record.Image) ([]record.Item, bool) { return image.Needs(platform) }
}

func (e *Engine) extraItems(image *record.Image) ([]record.Item, bool) {
	return e.Inventory.Contents(image).Extras, true
}

// fill stores the selected items of want's image.
func (e *Engine) fill(ctx context.Context, want fetch.Want, selected selection) error {
	inv := e.Inventory
	// Each round reads one level of manifests, and Learn bounds the levels.
	for {
		image := inv.Ledger.Image(want.Repo.String(), want.Image)
		if image == nil {
			return errRecordGone
		}
		want.Hints = inv.Hints(image)
		want.Public = image.Visibility == record.Public
		items, known := selected(image)
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(pacing.BlobsAtOnce)
		for _, item := range items {
			_, read := image.Listing(item.Digest)
			want := want
			want.Item = item
			switch {
			case !known && item.IsManifest() && !read:
				group.Go(func() error { return e.unlessAbsent(ctx, image, want, e.read(ctx, want)) })
			case known && !inv.Has(item):
				group.Go(func() error { return e.unlessAbsent(ctx, image, want, e.keep(ctx, image, want)) })
			}
		}
		if err := group.Wait(); err != nil || known {
			return err
		}
	}
}

func (e *Engine) readManifest(ctx context.Context, want fetch.Want) ([]byte, error) {
	return e.Fetcher.ReadAll(ctx, want, func(metrics.Source, int) {})
}

// read adds what a manifest lists to the image's record.
func (e *Engine) read(ctx context.Context, want fetch.Want) error {
	body, err := e.readManifest(ctx, want)
	if err != nil {
		return err
	}
	return e.Inventory.Record(imageOf(want), want.Item, body)
}

func imageOf(want fetch.Want) inventory.ID {
	return inventory.ID{Repo: want.Repo.String(), Digest: want.Image}
}

// keep stores an item. A registry need not have a blob whose descriptor embeds it, since clients then never ask for it.
func (e *Engine) keep(ctx context.Context, image *record.Image, want fetch.Want) error {
	err := e.Fetcher.Keep(ctx, want)
	if oci.StatusOf(err) != http.StatusNotFound {
		return err
	}
	data := e.embeddedData(ctx, image, want)
	if data == nil {
		return err
	}
	release, err := e.Fetcher.Receive(ctx, want, bytes.NewReader(data))
	if err != nil {
		return err
	}
	defer release()
	e.Inventory.Prove(imageOf(want), want.Item)
	return nil
}

// embeddedData returns the "data" field of the item's descriptor, or nil if it has none.
func (e *Engine) embeddedData(ctx context.Context, image *record.Image, want fetch.Want) []byte {
	blob := want.Item
	parent, found := image.Parent(blob.Digest)
	if !found {
		return nil
	}
	want.Item = parent
	body, err := e.readManifest(ctx, want)
	var parsed v1.Manifest
	if err != nil || json.Unmarshal(body, &parsed) != nil {
		return nil
	}
	for _, descriptor := range append(parsed.Layers, parsed.Config) {
		if descriptor.Digest == blob.Digest && descriptor.Data != nil {
			return descriptor.Data
		}
	}
	return nil
}

// unlessAbsent returns the failure to fetch an item, unless the registry has the image without that item.
// It then records the absence, so that no replica waits for the item.
func (e *Engine) unlessAbsent(ctx context.Context, image *record.Image, want fetch.Want, failure error) error {
	if oci.StatusOf(failure) != http.StatusNotFound || !image.MayLack(want.Item) || !e.Inventory.ExactReplicas() {
		return failure
	}
	// A 404 may also mean that the whole image was deleted, or is hidden from these logins.
	question := origin.Question{Repo: want.Repo, Logins: want.Logins, Optional: true}
	_, outcome := origin.Ask(ctx, e.Origin, question, func(credential oci.Credential) (upstream.Resolved, error) {
		return e.Origin.Resolve(ctx, want.Repo, credential, want.Image.String())
	})
	if outcome.Err != nil {
		return failure
	}
	absence := record.Absence{Digest: want.Item.Digest, Checked: record.StampAt(time.Now())}
	update := &record.Image{Root: image.Root, Absences: []record.Absence{absence}}
	e.Inventory.Ledger.Write(record.Entry{Repo: want.Repo.String(), Image: update})
	return nil
}

// recheckAbsences asks again for the absent items that were last checked before a time. Fetching one voids its absence.
func (e *Engine) recheckAbsences(ctx context.Context, image *record.Image, want fetch.Want, before time.Time) {
	for _, item := range slices.Collect(image.Items()) {
		absence, absent := image.Absence(item)
		if !absent || !absence.Checked.Time().Before(before) {
			continue
		}
		want.Item = item
		if err := e.unlessAbsent(ctx, image, want, e.Fetcher.Keep(ctx, want)); err != nil {
			return // the registry is failing, and the image is complete without it
		}
	}
}
