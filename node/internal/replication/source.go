package replication

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/node/internal/download"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ingest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// source is the ingest.Source of a replica: other peers, and upstream for what none of them has.
type source struct {
	cfg         *Config
	repo        ref.Repository
	credentials []registries.Credential
	displace    bool
	peersOnly   bool
}

func (s source) request(image *record.Image, item record.Item) download.Request {
	request := s.cfg.Fetcher.NewRequest(s.repo, image, item, s.credentials)
	request.Background = true
	request.Displace = s.displace
	request.PeersOnly = s.peersOnly
	return request
}

// ReadManifest implements ingest.Source.
func (s source) ReadManifest(ctx context.Context, image *record.Image, item record.Item) ([]byte, error) {
	body, _, err := s.cfg.Fetcher.ReadManifest(ctx, s.request(image, item))
	return body, s.skipIfAbsent(ctx, image, item, err)
}

// Store implements ingest.Source.
func (s source) Store(ctx context.Context, image *record.Image, item record.Item) error {
	if s.cfg.Replicas.Has(item) {
		return nil
	}
	request := s.request(image, item)
	err := s.cfg.Fetcher.Ensure(ctx, request)
	if oci.StatusOf(err) != http.StatusNotFound {
		return err
	}
	// A registry need not have a blob whose descriptor embeds it, since clients then never ask for it.
	data := s.embeddedData(ctx, image, item)
	if data == nil {
		return s.skipIfAbsent(ctx, image, item, err)
	}
	release, err := s.cfg.Fetcher.Receive(ctx, request, bytes.NewReader(data))
	if err != nil {
		return err
	}
	defer release()
	s.cfg.Replicas.MarkVerified(request.ImageID(), item)
	return nil
}

// embeddedData returns the "data" field of a blob's descriptor, or nil if it has none.
func (s source) embeddedData(ctx context.Context, image *record.Image, blob record.Item) []byte {
	parent, found := image.Parent(blob.Digest)
	if !found {
		return nil
	}
	body, _, err := s.cfg.Fetcher.ReadManifest(ctx, s.request(image, parent))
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

// skipIfAbsent returns the failure to fetch an item, unless the registry has the image without that
// item. It then records the absence, so that no replica waits for the item, and returns ingest.ErrSkip.
func (s source) skipIfAbsent(ctx context.Context, image *record.Image, item record.Item, failure error) error {
	if oci.StatusOf(failure) != http.StatusNotFound || !image.MayLack(item) || !s.cfg.Assessor.ExactReplicas() {
		return failure
	}
	// A 404 may also mean that the whole image was deleted, or is hidden from these credentials.
	request := registries.Request{Repo: s.repo, Credentials: s.credentials, Optional: true, Background: true}
	if _, result := s.cfg.Registries.Resolve(ctx, request, image.Root.Digest.String()); result.Err != nil {
		return failure
	}
	absence := record.Absence{Digest: item.Digest, CheckedAt: record.TimestampOf(time.Now())}
	s.cfg.Records.Write(record.Entry{Repo: s.repo.String(), Image: &record.Image{Root: image.Root, Absences: []record.Absence{absence}}})
	return ingest.ErrSkip
}

// recheckAbsences asks again for the absent items that were last checked before a time. Fetching one voids its absence.
func (s source) recheckAbsences(ctx context.Context, image *record.Image, before time.Time) {
	for item := range image.Items() {
		if absence, absent := image.Absence(item); !absent || !absence.CheckedAt.Time().Before(before) {
			continue
		}
		if err := s.Store(ctx, image, item); err != nil && !errors.Is(err, ingest.ErrSkip) {
			return // the registry is failing, and the image is complete without these items
		}
	}
}
