package fetch

import (
	"context"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// passage streams an item through without keeping it: when it does not fit, or
// when the copy that we have is not this repository's to use.
type passage struct {
	feed   *feed
	buffer []byte
	// verifier is nil unless the passage began at the first byte.
	verifier digest.Verifier
	release  func() bool
}

func (f *Fetcher) pass(ctx context.Context, want Request, offset int64) *passage {
	p := &passage{feed: f.newFeed(ctx, want, nil), buffer: make([]byte, min(want.Item.Size, store.ChunkSize/2))}
	p.feed.offset.Store(offset)
	p.release = context.AfterFunc(f.ctx, p.feed.cancel)
	if offset == 0 {
		p.verifier = want.Item.Digest.Verifier()
	}
	return p
}

// Next must be asked for the bytes in order. It holds the last ones back if the digest is wrong.
func (p *passage) Next(_ context.Context, offset int64) ([]byte, error) {
	item := p.feed.want.Item
	if offset >= item.Size {
		return nil, io.EOF
	}
	piece, least := p.buffer[:min(int64(len(p.buffer)), item.Size-offset)], 1
	if int64(len(piece)) == item.Size { // holding a small item back lets a bad source be replaced unseen
		least = len(piece)
	}
	n, err := io.ReadAtLeast(p.feed, piece, least)
	if err != nil {
		if p.feed.Fetcher.ctx.Err() != nil {
			return nil, ErrStopped
		}
		return nil, err
	}
	if p.verifier != nil {
		_, _ = p.verifier.Write(p.buffer[:n]) // hashes never fail
		if offset+int64(n) == item.Size {
			if !p.verifier.Verified() {
				return nil, p.feed.blame(fmt.Errorf("%w %s", store.ErrMismatch, item.Digest))
			}
			p.feed.markVerified(p.feed.want)
		}
	}
	return p.buffer[:n], nil
}

func (p *passage) Close() {
	p.release()
	p.feed.finish(wave.Abandoned)
	p.feed.close()
}
