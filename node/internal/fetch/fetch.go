// Package fetch gets one blob or manifest from wherever it is: this peer's store,
// another peer, or upstream, which the whole mesh asks only once.
//
// Readers get bytes as they arrive, and see one unbroken stream however often
// its source changes. No byte is handed to a repository that has not shown that
// it has the content; see label.
package fetch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/kuik-mesh/kuik-mesh/node/internal/gc"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/transfer"
)

const (
	maxDownloads    = 256
	rememberedLiars = 256
)

var (
	// ErrStopped ends the work of a peer that is shutting down.
	ErrStopped = errors.New("this peer is shutting down")
	// ErrTooManyDownloads means that an item cannot be stored now, although there may be room for it.
	ErrTooManyDownloads = fmt.Errorf("%d downloads are under way, which is this peer's limit", maxDownloads)
)

// Quota makes room in the blob store.
type Quota interface {
	Allocate(context.Context, gc.Allocation) (*store.Sparse, error)
	WriteFailed(error)
}

// Replicas is told when a repository has shown that it has an item.
type Replicas interface {
	MarkVerified(record.ImageID, record.Item)
}

// Holders names the other peers that have an image.
type Holders interface {
	OtherHolders(*record.Image) []string
}

// Registries sends requests upstream.
type Registries interface {
	Confirm(context.Context, registries.Request, record.Item) (int64, registries.Result)
	Open(ctx context.Context, request registries.Request, item record.Item, offset int64) (*upstream.Body, registries.Result)
}

// Config is what a Fetcher works with.
type Config struct {
	Mesh       *mesh.Mesh
	Store      *store.Store
	Quota      Quota
	Replicas   Replicas
	Holders    Holders
	Registries Registries
	Metrics    *metrics.Metrics
	Log        *slog.Logger
	// PeerTimeout is how long a coordinator or a parent may take to respond.
	PeerTimeout time.Duration
	// BackgroundRate caps background traffic in each direction, in bytes a second.
	BackgroundRate int64
	// UpstreamBackgroundRate, unless it is 0, also caps what comes from registries.
	UpstreamBackgroundRate int64
}

// Fetcher is safe for concurrent use.
type Fetcher struct {
	Config
	coordinator *coordinator.Coordinator
	client      *transfer.Client
	server      *transfer.Server
	progress    mesh.Method[coordinator.Key, progress]
	pacer       *pacer
	turns       turns
	// liars are the peers that took part in a download that came out wrong.
	liars *lru.Cache[coordinator.Key, []string]

	mu        sync.Mutex
	downloads map[coordinator.Key]*download

	ctx     context.Context
	stop    context.CancelCauseFunc
	workers sync.WaitGroup
}

// New registers the fetcher's calls and starts to serve other peers.
func New(cfg Config) *Fetcher {
	liars, _ := lru.New[coordinator.Key, []string](rememberedLiars) // fails only for a size below 1
	f := &Fetcher{
		Config: cfg, coordinator: coordinator.New(cfg.Mesh, cfg.PeerTimeout), client: transfer.NewClient(cfg.Mesh),
		progress: mesh.Method[coordinator.Key, progress]{Name: "blob.progress", Patience: cfg.PeerTimeout * 3 / 2},
		pacer:    newPacer(cfg.BackgroundRate, cfg.UpstreamBackgroundRate), liars: liars, downloads: map[coordinator.Key]*download{},
	}
	f.ctx, f.stop = context.WithCancelCause(context.Background())
	mesh.Handle(cfg.Mesh, f.progress, f.answerProgress)
	f.server = transfer.Serve(cfg.Mesh, uploads{f}, cfg.Log)
	return f
}

// Close suspends the downloads, which resume after a restart.
func (f *Fetcher) Close() {
	f.mu.Lock()
	f.stop(ErrStopped)
	f.mu.Unlock()
	f.server.Close()
	f.workers.Wait()
	f.client.CloseIdle()
}

// Downloads is the number under way.
func (f *Fetcher) Downloads() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.downloads)
}

// ReadManifest returns a manifest that matches its digest, and where it came from.
func (f *Fetcher) ReadManifest(ctx context.Context, want Request) (body []byte, from metrics.Source, err error) {
	if want.Item.Size > manifest.MaxSize {
		return nil, "", oci.Errorf(http.StatusUnprocessableEntity, "MANIFEST_INVALID",
			"%s lists manifest %s with %d bytes, and the limit is %d", want.Repo, want.Item.Digest, want.Item.Size, manifest.MaxSize)
	}
	from = metrics.Local
	// Nothing has left this peer yet, so wrong bytes can still be replaced.
	for range 2 {
		var stream *Stream
		stream, err = f.Open(ctx, want, 0, want.Item.Size, func(source metrics.Source, _ int) { from = source })
		if err == nil {
			buffer := bytes.NewBuffer(make([]byte, 0, want.Item.Size))
			_, err = stream.WriteTo(buffer)
			_ = stream.Close()
			body = buffer.Bytes()
		}
		if !errors.Is(err, store.ErrMismatch) {
			break
		}
	}
	return body, from, err
}

// Receive stores an item that did not come through a wave, verifying it. It cannot be evicted until release is called.
func (f *Fetcher) Receive(ctx context.Context, want Request, content io.Reader) (release func(), err error) {
	if f.Store.Has(want.Item.Digest, want.Item.Size) {
		// Whoever hands it over must still have the bytes, to have any claim on our copy.
		verifier := want.Item.Digest.Verifier()
		if _, err := io.Copy(verifier, content); err != nil || !verifier.Verified() {
			return nil, errors.Join(err, store.ErrMismatch)
		}
		return f.Store.Hold(want.Item.Digest), nil
	}
	want.Exists = true
	writer, err := f.allocate(ctx, want)
	if err != nil {
		return nil, err
	}
	if _, err = io.CopyN(io.Discard, content, writer.Offset()); err == nil {
		err = writer.Fill(content)
	}
	if err != nil {
		writer.Discard()
		return nil, err
	}
	release = f.Store.Hold(want.Item.Digest)
	if err := writer.Commit(); err != nil {
		release()
		return nil, err
	}
	f.coordinator.Announce(want.key(), want.Item.Size)
	return release, nil
}

// Ensure returns once the item is in the store and its repository has shown that it has it.
func (f *Fetcher) Ensure(ctx context.Context, want Request) error {
	if d := want.Item.Digest; want.Item.Size == 0 && d != d.Algorithm().FromBytes(nil) {
		return fmt.Errorf("%s lists %s as empty: %w", want.Repo, d, store.ErrMismatch)
	}
	for attempt := 1; ; attempt++ {
		if want.Item.Verified && f.Store.Has(want.Item.Digest, want.Item.Size) {
			return nil
		}
		if stored, err := f.Store.Open(want.Item.Digest); err == nil {
			_, refusal := f.vet(ctx, want, transfer.About{Size: stored.Size(), Label: stored.Label(), Complete: true})
			stored.Close()
			if refusal == nil {
				return nil
			}
			return f.prove(ctx, want)
		}
		d, own, err := f.join(ctx, want)
		if err == nil {
			select {
			case <-d.done:
				err = d.err
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		// Somebody else's credential may have failed where ours will not.
		if err != nil && (own && !blamesMirror(err) || attempt >= maxAttempts) {
			return err
		}
		if attempt > maxAttempts {
			return errors.New("it keeps vanishing from the store")
		}
	}
}

// prove has the wanting repository deliver bytes that we already store under another name.
func (f *Fetcher) prove(ctx context.Context, want Request) error {
	through := f.pass(ctx, want, 0)
	defer through.Close()
	for offset := int64(0); ; {
		data, err := through.Next(ctx, offset)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		offset += int64(len(data))
	}
}
