//go:build e2e

package faults

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const linkMbit = 5

// edgeSite is three peers with the settings of examples/edge.yaml, and upstream behind a slow link.
func edgeSite(t *testing.T) (scene, *netlab.Network, *netlab.Host) {
	t.Helper()
	network, hosts := mesh.Hosts(t, 4)
	require.NoError(t, network.Shape(hosts[0], linkMbit))
	flags := []string{"--upstream-retry", "1m", "--upstream-background-rate", "100KiB", "--metered-upstream"}
	s := prepare(t, hosts[0], mesh.Config{Hosts: hosts[1:], Flags: flags})
	require.NoError(t, s.Start(t.Context()))
	return s, network, hosts[0]
}

// flap takes the link down for 1.5 s of every 4.5, starting at once. Every other time the connections are lost with it.
func (s scene) flap(ctx context.Context, network *netlab.Network, upHost *netlab.Host) (drops int, err error) {
	// The pauses are the fault itself: how long the link is down, and how long it is up.
	pause := func(length time.Duration) {
		select {
		case <-ctx.Done():
		case <-time.After(length):
		}
	}
	for ; ctx.Err() == nil && err == nil; drops++ {
		err = network.Split(upHost)
		if drops%2 == 1 {
			s.up.Fail(testregistry.Down)
		}
		pause(1500 * time.Millisecond)
		s.up.Fail(testregistry.Healthy)
		err = errors.Join(err, network.Heal(upHost))
		pause(3 * time.Second)
	}
	return drops, err
}

func TestAnImageCrossesALinkThatDropsOnce(t *testing.T) {
	t.Parallel()
	s, network, upHost := edgeSite(t)
	image := s.up.PushNew(repository, "v1", 3*mib, mib)
	flapping, stop := context.WithCancel(t.Context())
	defer stop()
	dropped, began := make(chan int, 1), time.Now()
	go func() {
		drops, err := s.flap(flapping, network, upHost)
		assert.NoError(t, err)
		dropped <- drops
	}()
	var pulls []<-chan error
	for _, peer := range s.Peers {
		pulls = append(pulls, s.background(t, peer, image))
	}
	for _, pull := range pulls {
		assert.NoError(t, <-pull)
	}
	stop()
	drops := <-dropped
	assert.GreaterOrEqual(t, drops, 2, "the download met too few drops to test anything")
	var arrived int64
	for _, peer := range s.Peers {
		fetched, err := peer.Fetched(t.Context())
		require.NoError(t, err)
		arrived += fetched.Upstream
	}
	traffic, err := upHost.Traffic()
	require.NoError(t, err)
	t.Logf("in %v and %d drops, the peers got %.3f copies, and the link carried %.2f with headers and losses",
		time.Since(began).Round(100*time.Millisecond), drops, float64(arrived)/float64(image.Size), float64(traffic.Sent)/float64(image.Size))
	assert.InDelta(t, 1, float64(arrived)/float64(image.Size), 0.05)
}

func TestBackgroundFetchingLeavesRoomOnTheLink(t *testing.T) {
	t.Parallel()
	s, _, upHost := edgeSite(t)
	image, began := s.up.PushNew(repository, "v1", mib, mib/2), time.Now()
	_, err := s.Peers[0].API.Fetch(t.Context(), api.FetchRequest{Image: s.up.Address() + "/" + repository + ":v1"})
	require.NoError(t, err)
	traffic, err := upHost.Traffic()
	require.NoError(t, err)
	// A slow machine only lowers the share.
	share := float64(traffic.Sent) * 8 / time.Since(began).Seconds() / (linkMbit * 1e6)
	t.Logf("the fetch took %.0f%% of the link", 100*share)
	assert.Less(t, share, 0.5)
	_, err = s.Peers[1].AwaitHolders(t.Context(), waitTimeout, image.Digest, 3)
	require.NoError(t, err)
	assert.LessOrEqual(t, s.up.Counts().BlobBytes, image.Size)
}
