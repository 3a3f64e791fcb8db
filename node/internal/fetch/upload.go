package fetch

import (
	"context"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/transfer"
)

// uploads is this peer as a parent.
type uploads struct{ *Fetcher }

func (u uploads) Source(ctx context.Context, request transfer.Request) (transfer.Source, error) {
	// A download may finish between the two looks, and is then in the store.
	refusal := transfer.ErrAbsent
	for look := range 2 {
		if stored, err := u.Store.Open(digest.Digest(request.Digest)); err == nil {
			return &upload{Fetcher: u.Fetcher, reader: stored, background: request.Background, ctx: ctx}, nil
		}
		if d := u.running(coordinator.Key{Scope: request.Scope, Digest: request.Digest}); d != nil && look == 0 {
			var source *upload
			if source, refusal = u.follow(ctx, d, request); refusal == nil {
				return source, nil
			}
		}
	}
	return nil, refusal
}

func (u uploads) follow(ctx context.Context, d *download, request transfer.Request) (*upload, error) {
	source := &upload{Fetcher: u.Fetcher, download: d, background: request.Background, child: &child{ticket: request.Ticket}}
	source.ctx, source.child.cut = context.WithCancel(ctx)
	waiting, cancel := context.WithTimeout(ctx, u.PeerTimeout)
	defer cancel()
	if !d.adopt(waiting, source.child) {
		source.child.cut()
		return nil, transfer.ErrOutOfTurn
	}
	// It has a place in its wave, so it has a writer.
	var err error
	if source.reader, err = d.writer.Follow(); err != nil {
		d.disown(source.child)
		source.child.cut()
		return nil, transfer.ErrAbsent
	}
	if !request.Background {
		d.feed.hurry()
	}
	return source, nil
}

type upload struct {
	*Fetcher
	reader     store.Reader
	background bool
	// ctx ends when the child is cut off.
	ctx context.Context
	// download and child are nil for a complete copy.
	download *download
	child    *child
}

func (u *upload) About() transfer.About {
	return transfer.About{Size: u.reader.Size(), Label: u.reader.Label(), Complete: u.download == nil}
}

func (u *upload) Next(_ context.Context, offset int64) ([]byte, error) {
	if err := u.ctx.Err(); err != nil {
		return nil, err
	}
	if u.download != nil {
		if err := u.download.flowing(u.ctx); err != nil {
			return nil, err
		}
	}
	data, err := u.reader.Next(u.ctx, offset)
	u.Metrics.Uploaded.Add(float64(len(data)))
	if u.background {
		u.pacer.wait(u.ctx, u.pacer.up, len(data), nil)
	} else {
		u.pacer.noteForeground()
	}
	return data, err
}

func (u *upload) Close() {
	u.reader.Close()
	if u.download != nil {
		u.download.disown(u.child)
		u.child.cut()
	}
}
