package fetch

import (
	"context"
	"errors"
	"io"

	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// ReceiveRest is Receive for a source that can start anywhere, and may break off. What has come is kept for the next call.
func (f *Fetcher) ReceiveRest(ctx context.Context, want Request, open func(offset int64) (io.Reader, error)) error {
	if f.Store.Has(want.Item.Digest, want.Item.Size) {
		content, err := open(0)
		if err != nil {
			return err
		}
		release, err := f.Receive(ctx, want, content)
		if err == nil {
			release()
		}
		return err
	}
	want.Exists = true
	writer, err := f.allocate(ctx, want)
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
		if err = writer.Commit(); err == nil {
			f.coordinator.Announce(want.key(), want.Item.Size)
		}
	}
	return err
}
