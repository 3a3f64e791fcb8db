package download

import (
	"bytes"
	"context"
	"errors"
	"io"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// Receive stores an item from a source outside the mesh, verifying it. It cannot be evicted until release is called.
func (e *Engine) Receive(ctx context.Context, want Request, content io.Reader) (release func(), err error) {
	blobs := e.cfg.Store
	if blobs.Has(want.Item.Digest, want.Item.Size) {
		if err := verify(want, content); err != nil {
			return nil, err
		}
		return blobs.Hold(want.Item.Digest), nil
	}
	writer, err := e.newWriter(ctx, want)
	if err != nil {
		return nil, err
	}
	_, err = io.CopyN(io.Discard, content, writer.Offset())
	if err == nil {
		err = writer.Fill(content)
	}
	if err != nil {
		writer.Discard()
		return nil, err
	}
	release = blobs.Hold(want.Item.Digest)
	if err := e.commit(want, writer); err != nil {
		release()
		return nil, err
	}
	return release, nil
}

// TryStore is Receive for a pull, which must not wait for a stalled disk. The item may not be stored when it returns.
func (e *Engine) TryStore(want Request, content []byte) {
	done := make(chan struct{})
	e.mu.Lock()
	if e.ctx.Err() != nil || e.cfg.Store.Stalled() {
		e.mu.Unlock()
		return
	}
	e.diskWorkers.Go(func() {
		defer close(done)
		release, err := e.Receive(e.ctx, want, bytes.NewReader(content))
		if err == nil {
			release()
		}
	})
	e.mu.Unlock()
	select {
	case <-done:
	case <-time.After(diskTimeout):
	}
}

// ReceiveRest is Receive for a source that can start anywhere, and may break off. What has come is kept for the next call.
func (e *Engine) ReceiveRest(ctx context.Context, want Request, open func(offset int64) (io.Reader, error)) error {
	if e.cfg.Store.Has(want.Item.Digest, want.Item.Size) {
		content, err := open(0)
		if err != nil {
			return err
		}
		return verify(want, content)
	}
	writer, err := e.newWriter(ctx, want)
	if err != nil {
		return err
	}
	content, err := open(writer.Offset())
	if err == nil {
		err = writer.Fill(content)
	}
	switch {
	case errors.Is(err, store.ErrDisk):
		writer.Discard()
	case err != nil:
		writer.Suspend()
	default:
		err = e.commit(want, writer)
	}
	return err
}

// verify checks content that is already stored. Whoever hands it over must still have the bytes, to have any claim on our copy.
func verify(want Request, content io.Reader) error {
	verifier := want.Item.Digest.Verifier()
	_, err := io.Copy(verifier, content)
	if err != nil || !verifier.Verified() {
		return errors.Join(err, store.ErrMismatch)
	}
	return nil
}

func (e *Engine) newWriter(ctx context.Context, want Request) (*store.Writer, error) {
	want.Exists = true
	file, err := e.allocate(ctx, want)
	if err != nil {
		return nil, err
	}
	return file.Writer()
}

func (e *Engine) commit(want Request, writer *store.Writer) error {
	if err := writer.Commit(); err != nil {
		return err
	}
	e.coordinator.Announce(want.key(), want.Item.Size)
	return nil
}
