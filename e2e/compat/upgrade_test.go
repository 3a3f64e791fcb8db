//go:build e2e

package compat

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/version"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

// stored is what one version has written: a pinned image, a private one, and the eviction of a third.
type stored struct{ pinned, private, evicted origin.Image }

// store leaves upstream down.
func (s scene) store(v version.Version, peer *mesh.Peer, prefix string) stored {
	s.t.Helper()
	s.upstream.Fail(testregistry.Healthy)
	images := stored{
		pinned:  s.upstream.PushNew(prefix+"/pinned", "v1", mib, 1000),
		private: s.pushPrivate(prefix + "/private"),
		evicted: s.upstream.PushNew(prefix+"/evicted", "v1", 1000),
	}
	s.succeed(v, peer, "pull", s.name(images.pinned), "--pin", "--replicas", strconv.Itoa(len(s.Peers)))
	require.NoError(s.t, s.pull(peer, images.private, credential))
	s.succeed(v, peer, "pull", s.name(images.evicted))
	s.succeed(v, peer, "evict", s.name(images.evicted))
	s.awaitListed(s.Peers, images.private, heldBy(s.Peers))
	s.awaitListed(s.Peers, images.evicted, absent)
	s.upstream.Fail(testregistry.Down)
	return images
}

func (s scene) checkStored(peer *mesh.Peer, images stored) {
	s.t.Helper()
	// The disk comes first, since a pull would fetch what is missing from the other peers.
	require.NoError(s.t, peer.CheckBlob(images.pinned.Layers[0]))
	require.NoError(s.t, peer.CheckBlob(images.private.Layers[0]))
	require.NoError(s.t, s.pull(peer, images.pinned, ""), "through %s", peer)
	s.checkPrivate(peer, images.private)
	s.awaitListed([]*mesh.Peer{peer}, images.pinned, pinnedWith(len(s.Peers)))
	s.awaitListed([]*mesh.Peer{peer}, images.evicted, absent)
}

// Peers are replaced one at a time: upgraded, rolled back and upgraded again. Upstream is down except while new images are stored.
// A single peer shows that the data directory alone has everything, which in a mesh the other peers could hide.
func TestCompatUpgradeAndRollback(t *testing.T) {
	version.EachRelease(t, func(t *testing.T, release, checkout version.Version) {
		for _, size := range []int{1, 3} {
			t.Run(fmt.Sprintf("MeshOf%d", size), func(t *testing.T) {
				t.Parallel()
				s := newScene(t, slices.Repeat([]version.Version{release}, size))
				require.NoError(t, s.Start(t.Context()))
				history := []stored{s.store(release, s.Peers[0], "first")}
				for round, v := range []version.Version{checkout, release, checkout} {
					for i, peer := range s.Peers {
						t.Logf("round %d: %s restarts as %s", round, peer, v.Name)
						s.restart(peer, v)
						for _, images := range history {
							s.checkStored(peer, images)
						}
						if i == 0 {
							history = append(history, s.store(v, peer, fmt.Sprintf("round%d", round)))
						}
					}
				}
			})
		}
	})
}

// keepPulling pulls an image again and again. The function that it returns stops that, and fails the test if any pull has failed.
func (s scene) keepPulling(peer *mesh.Peer, image origin.Image) (stop func()) {
	var stopped atomic.Bool
	var puller errgroup.Group
	puller.Go(func() error {
		for {
			last := stopped.Load()
			if err := s.pull(peer, image, ""); err != nil || last {
				return err
			}
		}
	})
	return func() {
		stopped.Store(true)
		assert.NoError(s.t, puller.Wait(), "a pull of a cached image")
	}
}

func TestCompatHandover(t *testing.T) {
	version.EachDirection(t, func(t *testing.T, from, to version.Version) {
		s := newScene(t, []version.Version{from}, "--handover")
		require.NoError(t, s.Start(t.Context()))
		peer := s.Peers[0]
		predecessor := peer.Process()
		t.Cleanup(predecessor.Kill)
		images := s.store(from, peer, "before")
		s.upstream.Fail(testregistry.Healthy)
		peer.Binary = to.Program("kuik-peer")

		// A successor that dies gives the sockets back.
		require.NoError(t, peer.Start(t.Context()))
		s.awaitVersion(peer, to)
		peer.Kill()
		s.awaitVersion(peer, from)

		// The response has begun, and upstream holds back its second half until the successor serves.
		image := s.upstream.PushNew("inflight", "v1", 8*mib)
		layer := image.Layers[0]
		gate := s.upstream.Hold(layer, 4*mib)
		defer gate.Release()
		ctx, cancel := context.WithTimeout(t.Context(), 2*waitTimeout)
		defer cancel()
		response, err := peer.Client(s.upstream.Address(), image.Repository).OpenBlob(ctx, layer)
		require.NoError(t, err)
		defer response.Close()
		verifier := layer.Verifier()
		_, err = io.CopyN(verifier, response, mib)
		require.NoError(t, err)

		stopPulling := s.keepPulling(peer, images.pinned)
		require.NoError(t, peer.Start(t.Context()))
		s.awaitVersion(peer, to)
		require.NoError(t, predecessor.Signal(syscall.SIGTERM))
		gate.Release()
		_, err = io.Copy(verifier, response)
		assert.NoError(t, err, "the response that was in flight")
		assert.True(t, verifier.Verified(), "the response that was in flight has wrong bytes")
		assert.NoError(t, predecessor.Wait(waitTimeout), "the exit status of the replaced process")
		stopPulling()

		s.upstream.Fail(testregistry.Down)
		s.checkStored(peer, images)
	})
}

// A runtime keeps its token when the peer is replaced, and signature checks need the recorded lists in an outage.
func TestCompatTokenAndLists(t *testing.T) {
	version.EachDirection(t, func(t *testing.T, from, to version.Version) {
		s := newScene(t, []version.Version{from})
		require.NoError(t, s.Start(t.Context()))
		peer := s.Peers[0]
		image := s.pushPrivate("private")
		client := peer.Client(s.upstream.Address(), image.Repository)
		client.Login = credential
		require.NoError(t, client.Expect(t.Context(), image.Tag, image.Digest))
		readLists := func() (bodies []string) {
			for _, path := range []string{"tags/list", "referrers/" + image.Digest.String()} {
				response, err := client.Open(t.Context(), http.MethodGet, path, nil)
				require.NoError(t, err)
				body, err := io.ReadAll(response.Body)
				response.Body.Close()
				require.NoError(t, err)
				bodies = append(bodies, string(body))
			}
			return bodies
		}
		before := readLists()

		s.upstream.Fail(testregistry.Down)
		s.restart(peer, to)
		// Without the credential, only the token that the client already has gives access.
		client.Login = ""
		assert.Equal(t, before, readLists())
	})
}
