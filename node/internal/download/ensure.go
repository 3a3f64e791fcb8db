package download

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/transfer"
)

// ReadManifest returns a manifest that matches its digest, and where it came from.
func (e *Engine) ReadManifest(ctx context.Context, want Request) (body []byte, from metrics.Source, err error) {
	if want.Item.Size > manifest.MaxSize {
		return nil, "", oci.Errorf(http.StatusUnprocessableEntity, "MANIFEST_INVALID",
			"%s lists manifest %s with %d bytes, and the limit is %d", want.Repo, want.Item.Digest, want.Item.Size, manifest.MaxSize)
	}
	from = metrics.Local
	// Nothing has left this peer yet, so wrong bytes can still be replaced.
	for range 2 {
		var stream *Stream
		stream, err = e.Open(ctx, want, 0, want.Item.Size, func(source metrics.Source, _ int) { from = source })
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

// Ensure returns once the item is in the store and its repository has shown that it has it.
func (e *Engine) Ensure(ctx context.Context, want Request) error {
	if d := want.Item.Digest; want.Item.Size == 0 && d != d.Algorithm().FromBytes(nil) {
		return fmt.Errorf("%s lists %s as empty: %w", want.Repo, d, store.ErrMismatch)
	}
	for attempt := 1; ; attempt++ {
		if want.Item.Verified && e.cfg.Store.Has(want.Item.Digest, want.Item.Size) {
			return nil
		}
		if stored, err := e.cfg.Store.Open(want.Item.Digest); err == nil {
			_, refusal := e.vet(ctx, want, transfer.About{Size: stored.Size(), Label: stored.Label(), Complete: true})
			stored.Close()
			if refusal == nil {
				return nil
			}
			return e.prove(ctx, want)
		}
		d, _, own, err := e.join(want, nil)
		if err == nil {
			err = d.await(ctx)
		}
		// Somebody else's credential may have failed where ours will not.
		if err != nil && (own && !blamesMirror(err) || attempt >= maxAttempts || ctx.Err() != nil) {
			return err
		}
		if attempt > maxAttempts {
			return errors.New("it keeps vanishing from the store")
		}
	}
}

// prove has the wanting repository deliver bytes that we already store under another name.
func (e *Engine) prove(ctx context.Context, want Request) error {
	stream := e.newStream(ctx, want, 0, want.Item.Size, nil)
	stream.passOnly = true
	defer stream.Close()
	if _, err := stream.WriteTo(io.Discard); err != nil {
		return err
	}
	e.markVerified(want) // the download does so too, but maybe only after the caller has looked
	return nil
}
