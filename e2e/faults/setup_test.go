//go:build e2e

package faults

import (
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
)

const (
	mib        = 1 << 20
	repository = "team/app"
	// waitTimeout bounds the waits for which nothing is promised.
	waitTimeout = time.Minute
)

var (
	peerBinary string
	threeZones = []string{"a", "b", "c"}
)

func TestMain(m *testing.M) { os.Exit(mesh.Main(m, &peerBinary)) }

// scene is a mesh and its upstream.
type scene struct {
	*mesh.Mesh
	up *origin.Origin
}

// prepare starts an upstream on a host, and readies a mesh that uses it.
func prepare(t *testing.T, upHost *netlab.Host, config mesh.Config) scene {
	t.Helper()
	up, err := origin.Start(upHost)
	require.NoError(t, err)
	t.Cleanup(up.Close)
	config.Binary, config.PlainHTTP = peerBinary, []string{up.Address()}
	return scene{mesh.Prepare(t, config), up}
}

// onLoopback starts an upstream and n peers.
func onLoopback(t *testing.T, n int, zones []string, flags ...string) scene {
	t.Helper()
	s := prepare(t, netlab.Local(), mesh.Config{Hosts: mesh.Loopback(n), Zones: zones, Flags: flags})
	require.NoError(t, s.Start(t.Context()))
	return s
}

// pull pulls an image by its tag, and fails unless exactly that image comes.
func (s scene) pull(ctx context.Context, peer *mesh.Peer, image origin.Image) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	if err := peer.Client(s.up.Address(), image.Repository).Expect(ctx, image.Tag, image.Digest); err != nil {
		return fmt.Errorf("pulling %s on %s: %w", image.Tag, peer.Name, err)
	}
	return nil
}

// timedPull requires a pull to succeed within the limit.
func (s scene) timedPull(t *testing.T, peer *mesh.Peer, image origin.Image, limit time.Duration) {
	t.Helper()
	started := time.Now()
	require.NoError(t, s.pull(t.Context(), peer, image))
	took := time.Since(started)
	t.Logf("the pull on %s took %v", peer.Name, took.Round(time.Millisecond))
	require.Less(t, took, limit)
}

// background starts a pull, and returns where its result will arrive.
func (s scene) background(t *testing.T, peer *mesh.Peer, image origin.Image) <-chan error {
	result := make(chan error, 1)
	go func() { result <- s.pull(t.Context(), peer, image) }()
	return result
}

// awaitSent waits until upstream has sent this many blob bytes in all.
func (s scene) awaitSent(t *testing.T, bytes int64) {
	t.Helper()
	require.NoError(t, poll.Until(t.Context(), waitTimeout, func(context.Context) error {
		if sent := s.up.Counts().BlobBytes; sent < bytes {
			return fmt.Errorf("upstream has sent %d bytes, not %d", sent, bytes)
		}
		return nil
	}))
}

// replicated pulls a new image on the first peer, and waits until it has a holder in each of three zones.
func (s scene) replicated(t *testing.T, tag string, layers ...int64) (origin.Image, []*mesh.Peer) {
	t.Helper()
	image := s.up.PushNew(repository, tag, layers...)
	require.NoError(t, s.pull(t.Context(), s.Peers[0], image))
	var holders []*mesh.Peer
	require.NoError(t, poll.Until(t.Context(), waitTimeout, func(ctx context.Context) error {
		listed, err := s.Peers[0].API.Images(ctx)
		holders = s.Named(mesh.Holders(listed, image.Digest)...)
		if err == nil && mesh.CountZones(holders) < 3 {
			return fmt.Errorf("the holders %v are not in three zones", holders)
		}
		return err
	}))
	return image, holders
}
