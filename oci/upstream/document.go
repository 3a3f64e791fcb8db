package upstream

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

const (
	// maxSmallManifest is the size up to which a manifest is read without waiting for memory.
	maxSmallManifest = 32 << 10
	// manifestMemory bounds the sum of the larger ones.
	manifestMemory = 3 * manifest.MaxSize
)

var errNoMemory = errors.New("the manifest has waited for other large ones to be read")

// readDocument reads, decodes and closes a body, unless it has more than limit bytes. A body that is labelled as encoded
// but cannot be decoded is returned as it is. room may be nil.
func (rc repoClient) readDocument(r apiResponse, limit int64, room *reservation) (body []byte, fits bool, err error) {
	defer r.Body.Close()
	if r.ContentLength > limit {
		return nil, false, nil
	}
	encodings := encodingsOf(r.Header)
	size := r.ContentLength
	if len(encodings) > 0 {
		size = -1
	}
	body, err = room.readAll(io.LimitReader(r.Body, limit+1), size)
	if err != nil {
		return nil, false, rc.unreachable(err)
	}
	if len(encodings) > 0 {
		decoded, err := room.decodeAll(body, encodings, limit+1)
		if errors.Is(err, errNoMemory) {
			return nil, false, rc.unreachable(err)
		}
		if err == nil {
			body = decoded
		}
	}
	return body, int64(len(body)) <= limit, nil
}

// reservation is one manifest's share of manifestMemory. It is empty until the manifest turns out to be large.
type reservation struct {
	ctx    context.Context // ends the wait for memory
	memory *semaphore.Weighted
	size   int64
}

// readAll reads content of the given size, or -1 if that is unknown.
func (r *reservation) readAll(content io.Reader, size int64) ([]byte, error) {
	if r == nil || r.size > 0 {
		return io.ReadAll(content)
	}
	start, err := io.ReadAll(io.LimitReader(content, maxSmallManifest+1))
	if err != nil || len(start) <= maxSmallManifest {
		return start, err
	}
	if size < 0 {
		size = manifest.MaxSize
	}
	if err := r.memory.Acquire(r.ctx, size); err != nil {
		return nil, fmt.Errorf("%w: %w", errNoMemory, context.Cause(r.ctx))
	}
	r.size = size
	all := bytes.NewBuffer(append(make([]byte, 0, size+1+bytes.MinRead), start...))
	_, err = all.ReadFrom(content)
	return all.Bytes(), err
}

func (r *reservation) decodeAll(encoded []byte, encodings []string, limit int64) ([]byte, error) {
	decoder, err := decode(bytes.NewReader(encoded), encodings)
	if err != nil {
		return nil, err
	}
	return r.readAll(io.LimitReader(decoder, limit), -1)
}

func (r *reservation) release() {
	if r != nil {
		r.memory.Release(r.size)
	}
}

// manifestHold keeps the reservation of the manifest that a call has returned.
type manifestHold struct {
	mu       sync.Mutex
	held     *reservation
	released bool
}

type holdKey struct{}

// HoldManifest returns a context for calls that may return a manifest's Body. A Client reads only a few large manifests
// at a time. The last one that was returned under this context counts among them until release is called, so that callers
// who are slower than the registry cannot collect them without bound. release may be called more than once.
func HoldManifest(ctx context.Context) (_ context.Context, release func()) {
	hold := &manifestHold{}
	return context.WithValue(ctx, holdKey{}, hold), func() {
		hold.mu.Lock()
		hold.released = true
		hold.mu.Unlock()
		hold.replace(nil)
	}
}

func holdOf(ctx context.Context) *manifestHold {
	hold, _ := ctx.Value(holdKey{}).(*manifestHold)
	return hold
}

// replace releases what is held, and holds next. Without a hold it releases next.
func (h *manifestHold) replace(next *reservation) {
	if h == nil {
		next.release()
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.held.release()
	h.held = next
	if h.released {
		next.release()
		h.held = nil
	}
}

// manifestReader reads a manifest that is held until Close.
type manifestReader struct {
	release func()

	mu      sync.Mutex // Close may be called during a Read
	content bytes.Reader
}

func (r *manifestReader) Read(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.content.Read(p)
}

func (r *manifestReader) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.content.Reset(nil)
	r.release()
	return nil
}
