package spool

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// Whatever the order of the bytes, the readers and the disk do: nobody waits for ever, a reader gets the bytes that were
// written or is told why not, a wrong blob is never read entirely, and memory is bounded and given back.
func TestRandomDownloads(t *testing.T) {
	for seed := range uint64(100) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			run(t, 1+random.Int64N(24*chunkSize), func(t *testing.T, f *fixture) { checkRandomDownload(t, f, random) })
		})
	}
}

func checkRandomDownload(t *testing.T, f *fixture, random *rand.Rand) {
	// Other downloads have taken most of the memory, so that a small blob does not fit into it.
	taken := sharedChunks - random.Int64N(8)
	require.True(t, f.memory.shared.TryAcquire(taken))
	defer f.memory.shared.Release(taken)
	wrong := random.IntN(4) == 0
	if wrong {
		f.content[random.Int64N(f.size)] ^= 1
	}
	f.resumeRandomChunks(random)
	diskIsHealthy := f.chooseDiskFault(random)
	saving, verifying := f.startSaving(), f.startVerifying()
	readers := f.startRandomReaders(random)
	sources := 1 + random.IntN(3)
	var writers []*job
	for range sources {
		own := rand.New(rand.NewPCG(random.Uint64(), 0))
		writers = append(writers, f.start(func() error { return f.writeRandomPieces(own) }))
	}

	time.Sleep(time.Hour)
	synctest.Wait()
	for _, writer := range writers {
		require.True(t, isClosed(writer.done), "a writer is stuck")
		require.NoError(t, writer.err)
	}
	require.True(t, isClosed(verifying.done), "the hash is stuck")
	assert.Equal(t, wrong, errors.Is(verifying.err, store.ErrMismatch))
	assert.Equal(t, !wrong, f.State().Verified)
	relays := f.State().RelayCause != nil
	for wanted, reading := range readers {
		require.True(t, isClosed(reading.done), "the reader of %v is stuck", *wanted)
		switch {
		case reading.err == nil:
			assert.False(t, wrong && wanted.Len() == f.size, "a wrong blob was read entirely")
		case errors.Is(reading.err, ErrNotKept):
			assert.True(t, relays)
		default:
			assert.True(t, wrong && errors.Is(reading.err, store.ErrMismatch), "%v", reading.err)
		}
	}
	if diskIsHealthy {
		require.NoError(t, saving.wait())
		assert.Len(t, f.file.chunks, int((f.size+chunkSize-1)/chunkSize))
	}
	for index, data := range f.file.chunks {
		r := f.rangeOf(index)
		assert.True(t, bytes.Equal(f.content[r.Start:r.End], data), "chunk %d on the disk", index)
	}
}

func (f *fixture) resumeRandomChunks(random *rand.Rand) {
	var left schedule.Set
	for range random.IntN(3) * 3 {
		r := f.rangeOf(random.Int64N(f.size) / chunkSize)
		if r.End < f.size {
			left.Add(r)
			f.file.chunks[r.Start/chunkSize] = f.content[r.Start:r.End]
		}
	}
	f.Resume(f.file, left)
	f.Disclose()
}

func (f *fixture) chooseDiskFault(random *rand.Rand) (healthy bool) {
	faults := []func() error{
		f.freeze,
		func() error { return store.ErrDisk },
		func() error {
			time.Sleep(time.Second)
			return nil
		},
	}
	kind := random.IntN(len(faults) + 1)
	if kind == len(faults) {
		return true
	}
	var goodWrites atomic.Int64
	goodWrites.Store(random.Int64N(8))
	f.file.beforeWrite = func() error {
		if goodWrites.Add(-1) >= 0 {
			return nil
		}
		return faults[kind]()
	}
	// Only a pull makes the spool give up on a disk. This one never needs a byte.
	f.newReader(Options{Range: schedule.Range{Start: f.size, End: f.size}})
	return false
}

func (f *fixture) startRandomReaders(random *rand.Rand) map[*schedule.Range]*job {
	readers := map[*schedule.Range]*job{}
	for range random.IntN(5) {
		wanted := schedule.Range{End: f.size}
		if random.IntN(2) == 0 {
			wanted.Start = random.Int64N(f.size)
			wanted.End = wanted.Start + 1 + random.Int64N(f.size-wanted.Start)
		}
		options := Options{Range: wanted, Local: random.IntN(2) == 0, OutOfOrder: random.IntN(2) == 0}
		delay := time.Duration(random.IntN(3)) * 20 * time.Millisecond
		pause := []time.Duration{0, time.Millisecond, 300 * time.Millisecond, 3 * time.Second}[random.IntN(4)]
		readers[&wanted] = f.start(func() error {
			time.Sleep(delay)
			r, err := f.NewReader(options)
			if err != nil {
				return err
			}
			defer r.Close()
			return f.read(r, wanted.Start, pause)
		})
	}
	return readers
}

// writeRandomPieces is one source. As under the scheduler, a relay gets its pieces in order.
func (f *fixture) writeRandomPieces(random *rand.Rand) error {
	const maxPiece, maxSources = 3, 3
	for state := f.State(); state.Offset < f.size; state = f.State() {
		offset := state.Offset
		if state.RelayCause == nil && random.IntN(2) == 0 {
			offset = random.Int64N(f.size) / chunkSize * chunkSize
		}
		end := f.rangeOf(offset/chunkSize + random.Int64N(maxPiece)).End
		for offset < end {
			next := min(offset+1+random.Int64N(chunkSize), end)
			if err := f.write(offset, next); err != nil {
				return err
			}
			offset = next
			time.Sleep(time.Duration(random.IntN(5)) * time.Millisecond)
		}
		// Beyond the free shared memory, there may be the pieces that came early when the relay began.
		if n := f.chunksInMemory(); n > 8+minChunks+maxSources*maxPiece {
			return fmt.Errorf("%d chunks are in memory", n)
		}
	}
	return nil
}
