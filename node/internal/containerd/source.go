package containerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/download"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ingest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// source is the ingest.Source of one import.
type source struct {
	importer *Importer
	repo     ref.Repository
	draft    *ingest.Draft
	// bytes were imported, and missing items were not.
	bytes   int64
	missing int
}

// walk imports what this node's platform needs. image is nil if the mesh has no record of it.
func (s *source) walk(ctx context.Context, image *record.Image, root digest.Digest) error {
	body, err := s.readManifest(root)
	if err != nil {
		return err
	}
	if image == nil {
		// The store does not keep the Content-Type that the registry sent.
		mediaType, _ := manifest.Identify("", body)
		image = &record.Image{Root: record.Item{Digest: root, Size: int64(len(body)), MediaType: mediaType}}
	}
	s.draft = ingest.NewDraft(image)
	return ingest.Walk(ctx, s.draft, s, ingest.Platforms(s.importer.Platform), 1)
}

func (s *source) close() {
	if s.draft != nil {
		s.draft.Close()
	}
}

// ReadManifest implements ingest.Source.
func (s *source) ReadManifest(_ context.Context, _ *record.Image, item record.Item) ([]byte, error) {
	body, err := s.readManifest(item.Digest)
	if isUnavailable(err) {
		return nil, ingest.ErrSkip
	}
	return body, err
}

// Store implements ingest.Source.
func (s *source) Store(ctx context.Context, image *record.Image, item record.Item) error {
	err := s.store(ctx, image, item)
	if isUnavailable(err) {
		s.missing++
		s.importer.Log.Debug("the runtime has no intact copy", "digest", item.Digest, "error", err)
		return ingest.ErrSkip
	}
	return err
}

// isUnavailable reports whether an item is left to a download. A runtime may discard layers once it has unpacked them.
func isUnavailable(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, store.ErrMismatch) || errors.Is(err, store.ErrBusy)
}

func (s *source) store(ctx context.Context, image *record.Image, item record.Item) error {
	file, err := s.importer.Open(item.Digest)
	if err != nil {
		return err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || info.Size() != item.Size {
		return cmp.Or(err, store.ErrMismatch)
	}
	request := download.Request{Repo: s.repo, Image: image.Root.Digest, Item: item, Public: image.Visibility == record.Public}
	release, err := s.importer.Receiver.Receive(ctx, request, file)
	if err != nil {
		return err
	}
	s.draft.MarkStored(item, release)
	s.bytes += item.Size
	return nil
}

func (s *source) readManifest(d digest.Digest) ([]byte, error) {
	file, err := s.importer.Open(d)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	body, err := io.ReadAll(io.LimitReader(file, manifest.MaxSize))
	if err == nil && d.Algorithm().FromBytes(body) != d {
		err = fmt.Errorf("%w %s", store.ErrMismatch, d)
	}
	return body, err
}
