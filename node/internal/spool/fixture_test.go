package spool

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// file is a File in memory, whose writes can be slow or fail.
type file struct {
	mu     sync.Mutex
	chunks map[int64][]byte
	// beforeWrite, unless it is nil, delays or fails a write.
	beforeWrite func() error
}

func (f *file) WriteChunk(index int64, data []byte) error {
	if f.beforeWrite != nil {
		if err := f.beforeWrite(); err != nil {
			return err
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.chunks[index] = bytes.Clone(data)
	return nil
}

func (f *file) ReadChunk(index int64, into []byte) ([]byte, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	data, written := f.chunks[index]
	if !written {
		return nil, fmt.Errorf("chunk %d was not written", index)
	}
	return append(into[:0], data...), nil
}

// fixture plays a spool's owner.
type fixture struct {
	*Spool
	t       *testing.T
	content []byte
	file    *file
	ctx     context.Context
	workers sync.WaitGroup
}

func run(t *testing.T, size int64, test func(*testing.T, *fixture)) {
	t.Helper()
	memnet.Bubble(t, func(t *testing.T) {
		memory := NewMemory()
		t.Cleanup(func() { assert.True(t, memory.shared.TryAcquire(sharedChunks), "shared memory was not given back") })
		test(t, newFixture(t, memory, size))
	})
}

// newFixture's spool is released when the test ends.
func newFixture(t *testing.T, memory *Memory, size int64) *fixture {
	f := &fixture{t: t, ctx: t.Context(), content: make([]byte, size), file: &file{chunks: map[int64][]byte{}}}
	_, _ = rand.NewChaCha8([32]byte{}).Read(f.content)
	f.Spool = memory.New(digest.FromBytes(f.content), size, schedule.Range{End: size})
	t.Cleanup(func() {
		f.workers.Wait()
		if f.owned {
			f.Release()
		}
		assert.True(t, isClosed(f.Released()))
	})
	return f
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// job is work on another goroutine.
type job struct {
	done chan struct{}
	err  error
}

func (f *fixture) start(work func() error) *job {
	j := &job{done: make(chan struct{})}
	f.workers.Go(func() {
		defer close(j.done)
		j.err = work()
	})
	return j
}

func (j *job) wait() error {
	<-j.done
	return j.err
}

// blocked reports whether the job is still waiting after a minute.
func (j *job) blocked() bool {
	time.Sleep(time.Minute)
	synctest.Wait()
	return !isClosed(j.done)
}

func (f *fixture) startSaving() *job {
	return f.start(func() error { return f.Save(f.ctx, f.file) })
}

func (f *fixture) startVerifying() *job {
	return f.start(func() error {
		err := f.Verify(f.ctx)
		if err != nil {
			f.Fail(err)
		}
		return err
	})
}

func (f *fixture) startRelay() {
	f.Relay(store.ErrNoRoom)
	f.startVerifying()
}

func (f *fixture) freeze() error {
	<-f.ctx.Done()
	return nil
}

func (f *fixture) write(start, end int64) error {
	for start < end {
		next := min(f.rangeOf(start/chunkSize).End, end)
		if err := f.Write(f.ctx, start, f.content[start:next]); err != nil {
			return err
		}
		start = next
	}
	return nil
}

func (f *fixture) mustWrite(start, end int64) {
	f.t.Helper()
	require.NoError(f.t, f.write(start, end))
}

func (f *fixture) startWriting() *job {
	return f.start(func() error { return f.write(0, f.size) })
}

// newReader reads the entire blob unless options has a Range. It is closed when the test ends.
func (f *fixture) newReader(options Options) *Reader {
	f.t.Helper()
	if options.Range.End == 0 {
		options.Range.End = f.size
	}
	r, err := f.NewReader(options)
	require.NoError(f.t, err)
	f.t.Cleanup(func() {
		f.workers.Wait()
		r.Close()
	})
	return r
}

// read checks the bytes from offset to the end of the reader's range, and pauses after each part.
func (f *fixture) read(r *Reader, offset int64, pause time.Duration) error {
	for offset < r.options.Range.End {
		data, err := r.Next(f.ctx, offset)
		if err != nil {
			return err
		}
		if len(data) == 0 || !bytes.Equal(f.content[offset:offset+int64(len(data))], data) {
			return fmt.Errorf("the %d bytes at %d are not those that were written", len(data), offset)
		}
		offset += int64(len(data))
		time.Sleep(pause)
	}
	return nil
}

func (f *fixture) startReading(r *Reader, pause time.Duration) *job {
	return f.start(func() error { return f.read(r, r.options.Range.Start, pause) })
}

func (f *fixture) chunksInMemory() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.chunks)
}
