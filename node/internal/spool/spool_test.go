package spool

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

const (
	window = relayChunks * chunkSize
	// pastWindow is the size of a blob that a relay cannot hold.
	pastWindow = window + 8*chunkSize
)

func between(start, end int64) schedule.Range { return schedule.Range{Start: start, End: end} }

func TestAReaderFollowsAChunkWhileItFills(t *testing.T) {
	run(t, 2*chunkSize, func(t *testing.T, f *fixture) {
		reading := f.startReading(f.newReader(Options{Range: between(0, 100)}), 0)
		synctest.Wait()
		began := time.Now()
		f.mustWrite(0, 100)
		require.NoError(t, reading.wait())
		assert.Equal(t, wakeDelay, time.Since(began))
	})
}

func TestBytesThatHaveArrivedAreNotReplaced(t *testing.T) {
	run(t, 2*chunkSize, func(t *testing.T, f *fixture) {
		f.mustWrite(0, 100)
		overlapping := append(make([]byte, 50), f.content[100:200]...)
		require.NoError(t, f.Write(t.Context(), 50, overlapping))
		assert.NoError(t, f.read(f.newReader(Options{Range: between(0, 200)}), 0, 0))
	})
}

func TestAWrongBlobNeverGivesItsLastByte(t *testing.T) {
	const size = 3 * chunkSize
	for name, from := range map[string]int64{"to a reader that goes in order": 0, "to one that skips to bytes that came early": 2 * chunkSize} {
		t.Run(name, func(t *testing.T) {
			run(t, size, func(t *testing.T, f *fixture) {
				f.content[size-10] ^= 1
				r := f.newReader(Options{})
				reading := f.start(func() error { return f.read(r, from, 0) })
				f.mustWrite(from, size)
				assert.True(t, reading.blocked())
				f.mustWrite(0, from)
				assert.True(t, reading.blocked())
				assert.ErrorIs(t, f.startVerifying().wait(), store.ErrMismatch)
				assert.ErrorIs(t, reading.wait(), store.ErrMismatch)
				assert.Equal(t, int64(size-1), r.offset)
			})
		})
	}
}

func TestASmallBlobIsWithheldUntilItIsVerified(t *testing.T) {
	run(t, chunkSize, func(t *testing.T, f *fixture) {
		reading := f.startReading(f.newReader(Options{Range: between(0, 1)}), 0)
		f.mustWrite(0, chunkSize)
		assert.True(t, reading.blocked())
		require.NoError(t, f.startVerifying().wait())
		assert.NoError(t, reading.wait())
	})
}

func TestResumedBytesAreWithheld(t *testing.T) {
	for name, unlock := range map[string]func(*fixture){
		"until they are disclosed":   (*fixture).Disclose,
		"until the blob is verified": func(f *fixture) { f.startVerifying() },
	} {
		t.Run(name, func(t *testing.T) {
			run(t, 2*chunkSize, func(t *testing.T, f *fixture) {
				f.file.chunks[0] = f.content[:chunkSize]
				f.Resume(f.file, schedule.Set{between(0, chunkSize)})
				reading := f.startReading(f.newReader(Options{Range: between(0, 1)}), 0)
				f.mustWrite(chunkSize, f.size)
				assert.True(t, reading.blocked())
				assert.Zero(t, f.State().Available)
				unlock(f)
				assert.NoError(t, reading.wait())
			})
		})
	}
}

func TestTheOwnerLearnsOfAReaderThatWaitsOutOfOrder(t *testing.T) {
	run(t, 4*chunkSize, func(t *testing.T, f *fixture) {
		tail := between(f.size-10, f.size)
		f.startReading(f.newReader(Options{Range: between(chunkSize, f.size)}), 0)
		reading := f.startReading(f.newReader(Options{Range: tail, OutOfOrder: true}), 0)
		<-f.Changed()
		assert.Equal(t, []schedule.Range{tail}, f.State().Waiting)
		f.mustWrite(3*chunkSize, f.size)
		require.NoError(t, reading.wait())
		assert.Empty(t, f.State().Waiting)
	})
}

func TestAReaderOfAStoredBlobHoldsUpNobodyAndOutlastsTheOwner(t *testing.T) {
	run(t, pastWindow, func(t *testing.T, f *fixture) {
		idle, err := f.NewReader(Options{Range: between(0, f.size)})
		require.NoError(t, err)
		saving, verifying := f.startSaving(), f.startVerifying()
		synctest.Wait()
		began := time.Now()
		f.mustWrite(0, f.size)
		require.NoError(t, errors.Join(saving.wait(), verifying.wait()))
		assert.Zero(t, time.Since(began))
		assert.LessOrEqual(t, f.chunksInMemory(), storingChunks)

		f.Release()
		assert.Zero(t, f.chunksInMemory())
		_, err = f.NewReader(Options{Range: between(0, f.size)})
		assert.ErrorIs(t, err, ErrNotKept)
		assert.NoError(t, f.read(idle, 0, 0))
		assert.False(t, isClosed(f.Released()))
		idle.Close()
	})
}

func TestADiskIsGivenUpOnlyIfItHoldsUpAPull(t *testing.T) {
	errFull := errors.New("the disk is full")
	taking := func(each time.Duration) func(*fixture) error {
		return func(*fixture) error {
			time.Sleep(each)
			return nil
		}
	}
	for name, test := range map[string]struct {
		beforeWrite func(*fixture) error
		background  bool
		relayCause  error
		within      time.Duration
	}{
		"just usable":             {beforeWrite: taking(MaxChunkTime), within: 3 * time.Second},
		"slow":                    {beforeWrite: taking(20 * MaxChunkTime), relayCause: ErrSlowDisk, within: 2 * time.Second},
		"slow, in the background": {beforeWrite: taking(20 * MaxChunkTime), background: true, within: time.Minute},
		"frozen":                  {beforeWrite: (*fixture).freeze, relayCause: ErrSlowDisk, within: maxDiskDelay + recheckInterval},
		"failing":                 {beforeWrite: func(*fixture) error { return errFull }, relayCause: errFull},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, 2*window, func(t *testing.T, f *fixture) {
				f.file.beforeWrite = func() error { return test.beforeWrite(f) }
				f.startSaving()
				f.startVerifying()
				reading := f.startReading(f.newReader(Options{Background: test.background}), 0)
				synctest.Wait()
				began := time.Now()
				f.mustWrite(0, f.size)
				require.NoError(t, reading.wait())
				assert.LessOrEqual(t, time.Since(began), test.within)
				assert.Equal(t, test.relayCause, f.State().RelayCause)
			})
		})
	}
}

func TestARelayKeepsAWindow(t *testing.T) {
	run(t, pastWindow, func(t *testing.T, f *fixture) {
		f.startRelay()
		_, err := f.NewReader(Options{Range: between(window, f.size)})
		assert.ErrorIs(t, err, ErrNotKept, "ahead of the window")
		f.mustWrite(0, f.size)
		oldest := f.State().Oldest
		assert.Equal(t, f.size-window, oldest)
		_, err = f.NewReader(Options{Range: between(oldest-1, f.size)})
		assert.ErrorIs(t, err, ErrNotKept, "behind the window")
		assert.NoError(t, f.read(f.newReader(Options{Range: between(oldest, f.size)}), oldest, 0))
	})
}

func TestARelayTurnsAwayAShortRangeFarAhead(t *testing.T) {
	run(t, window, func(t *testing.T, f *fixture) {
		short := f.startReading(f.newReader(Options{Range: between(window/2, window/2+100), OutOfOrder: true}), 0)
		long := f.startReading(f.newReader(Options{Range: between(window/2, window), OutOfOrder: true}), 0)
		synctest.Wait()
		f.startRelay()
		assert.ErrorIs(t, short.wait(), ErrNotKept)
		f.mustWrite(0, f.size)
		assert.NoError(t, long.wait())
	})
}

func TestARelayWaitsForItsOnlyReader(t *testing.T) {
	run(t, pastWindow, func(t *testing.T, f *fixture) {
		f.startRelay()
		r := f.newReader(Options{})
		assert.True(t, f.startWriting().blocked())
		assert.Equal(t, relayChunks, f.chunksInMemory())
		assert.NoError(t, f.read(r, 0, 0))
	})
}

func TestWhichReaderARelayLeavesBehind(t *testing.T) {
	const slow, stopped = 200 * time.Millisecond, time.Minute
	for name, test := range map[string]struct {
		pause                time.Duration
		laggardIsLocal, left bool
	}{
		"a slow peer":       {pause: slow, left: true},
		"a stopped peer":    {pause: stopped, left: true},
		"no slow runtime":   {pause: slow, laggardIsLocal: true},
		"a stopped runtime": {pause: stopped, laggardIsLocal: true, left: true},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, 2*window, func(t *testing.T, f *fixture) {
				f.startRelay()
				laggard := f.startReading(f.newReader(Options{Local: test.laggardIsLocal}), test.pause)
				other := f.startReading(f.newReader(Options{Local: !test.laggardIsLocal}), 0)
				began := time.Now()
				f.startWriting()
				require.NoError(t, other.wait())
				if !test.left {
					assert.NoError(t, laggard.wait())
					return
				}
				assert.Less(t, time.Since(began), 2*time.Second)
				assert.ErrorIs(t, laggard.wait(), ErrNotKept)
			})
		})
	}
}

func TestSpoolsShareBoundedMemoryAndEachStillMakesProgress(t *testing.T) {
	run(t, window+chunkSize, func(t *testing.T, first *fixture) {
		fixtures := []*fixture{first}
		for range sharedChunks/relayChunks + 1 {
			fixtures = append(fixtures, newFixture(t, first.memory, first.size))
		}
		var last *Reader
		var total int
		for _, f := range fixtures {
			f.startRelay()
			last = f.newReader(Options{})
			require.True(t, f.startWriting().blocked())
			total += f.chunksInMemory()
		}
		assert.Equal(t, sharedChunks+minChunks*len(fixtures), total)
		starved := fixtures[len(fixtures)-1]
		assert.Equal(t, minChunks, starved.chunksInMemory())
		assert.NoError(t, starved.read(last, 0, 0))
	})
}

func TestAPassThroughKeepsLittleAndVerifiesOnlyAnEntireBlob(t *testing.T) {
	const size = 4 * passThroughChunks * chunkSize
	for start, want := range map[int64]error{0: store.ErrMismatch, chunkSize: nil} {
		t.Run(fmt.Sprint("from ", start), func(t *testing.T) {
			run(t, size, func(t *testing.T, f *fixture) {
				f.Release()
				f.Spool = f.memory.NewPassThrough(f.digest, size, between(start, size))
				f.content[size/2] ^= 1
				if f.Verifiable() {
					f.startVerifying()
				}
				r := f.newReader(Options{Range: between(start, size)})
				assert.True(t, f.start(func() error { return f.write(start, size) }).blocked())
				assert.Equal(t, passThroughChunks, f.chunksInMemory())
				assert.ErrorIs(t, f.read(r, start, 0), want)
			})
		})
	}
}
