//go:build e2e

package scale

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
)

// cost is what a peer's process has used in some time.
type cost struct {
	elapsed, cpu time.Duration
	// bytes crossed its link in either direction, with all headers.
	bytes int64
	// resident is its memory at the end, and peak the most before that.
	resident, peak int64
}

// percentOfCore is the CPU that was used.
func (c cost) percentOfCore() float64 { return 100 * c.cpu.Seconds() / c.elapsed.Seconds() }

func (c cost) kilobytesPerSecond() float64 { return float64(c.bytes) / 1000 / c.elapsed.Seconds() }

// meter measures one process of a peer.
type meter struct {
	peer    *mesh.Peer
	started time.Time
	before  cost
}

func startMeter(t *testing.T, peer *mesh.Peer) meter {
	t.Helper()
	require.True(t, peer.Running(), "%s has exited, perhaps for lack of memory", peer)
	require.NoError(t, peer.Process().ResetPeak())
	return meter{peer: peer, started: time.Now(), before: meter{peer: peer}.read(t)}
}

// read returns the cost since the meter started.
func (m meter) read(t *testing.T) cost {
	t.Helper()
	require.True(t, m.peer.Running(), "%s has exited, perhaps for lack of memory", m.peer)
	usage, err := m.peer.Process().Usage()
	require.NoError(t, err)
	traffic, err := m.peer.Host.Traffic()
	require.NoError(t, err)
	return cost{
		elapsed: time.Since(m.started), cpu: usage.CPU - m.before.cpu, bytes: traffic.Sent + traffic.Received - m.before.bytes,
		resident: usage.Resident, peak: usage.PeakResident,
	}
}
