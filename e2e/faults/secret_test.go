//go:build e2e

package faults

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func TestTheSecretChangesWithoutAFailedPullOrALostGrant(t *testing.T) {
	const credential = "alice:her-password"
	ctx := t.Context()
	s := prepare(t, netlab.Local(), mesh.Config{Hosts: mesh.Loopback(4), Flags: []string{"--replicas", "1"}})
	old, fresh := secret.Generate(), secret.Generate()
	for _, peer := range s.Peers {
		require.NoError(t, peer.WriteSecret(old))
		peer.API = clientWith(t, peer, old)
	}
	require.NoError(t, s.Start(ctx))
	private := s.up.PushNew("alice/app", "v1", mib)
	s.up.Restrict(private.Repository, credential)
	pullPrivate := func(peer *mesh.Peer, as string) error {
		client := peer.Client(s.up.Address(), private.Repository)
		client.Login = as
		return client.Expect(ctx, private.Tag, private.Digest)
	}
	require.NoError(t, pullPrivate(s.Peers[0], credential))

	loading, stop := context.WithCancel(ctx)
	var load sync.WaitGroup
	defer load.Wait()
	defer stop()
	var rounds atomic.Int64
	load.Go(func() { s.keepCrossingPeers(loading, t, &rounds) })
	for _, step := range [][]byte{slices.Concat(old, fresh), slices.Concat(fresh, old), fresh} {
		for _, peer := range s.Peers {
			awaited := strings.Count(peer.Log(), secretChanged) + 1
			require.NoError(t, peer.WriteSecret(step))
			require.NoError(t, poll.Until(ctx, waitTimeout, func(context.Context) error {
				if strings.Count(peer.Log(), secretChanged) < awaited {
					return fmt.Errorf("%s has not logged %q", peer, secretChanged)
				}
				return nil
			}))
			// The peers now disagree. The round under way may have begun earlier, so wait for the one after it.
			awaitedRounds := rounds.Load() + 2
			require.NoError(t, poll.Until(ctx, waitTimeout, func(context.Context) error {
				if rounds.Load() < awaitedRounds {
					return errors.New("the pulls have stalled")
				}
				return nil
			}))
		}
	}
	stop()
	load.Wait()

	_, err := s.Peers[1].API.SetPins(ctx, api.PinSet{Owner: "test"})
	assert.Error(t, err, "the retired secret still works")
	s.up.Fail(testregistry.Down)
	for _, peer := range s.Peers {
		peer.API = clientWith(t, peer, fresh)
	}
	s.Peers[3].Kill()
	require.NoError(t, s.Start(ctx))
	for _, peer := range s.Peers {
		assert.NoError(t, pullPrivate(peer, credential), "on %s", peer)
		assert.Error(t, pullPrivate(peer, "alice:guess"), "on %s", peer)
	}
}

const secretChanged = "mesh secret changed"

func clientWith(t *testing.T, peer *mesh.Peer, text []byte) *api.Client {
	t.Helper()
	ring, err := secret.Parse(text)
	require.NoError(t, err)
	return api.NewClient(peer.StatusAddress, ring)
}

// keepCrossingPeers pulls each new image on one peer, deletes it upstream, and pulls it on all the others.
// It counts the images in rounds.
func (s scene) keepCrossingPeers(ctx context.Context, t *testing.T, rounds *atomic.Int64) {
	for n := 0; ctx.Err() == nil; n++ {
		image := s.up.PushNew(repository, fmt.Sprint("v", n), 256<<10)
		assert.NoError(t, s.pull(t.Context(), s.Peers[n%len(s.Peers)], image))
		for _, peer := range s.Peers {
			assert.NoError(t, peer.AwaitImages(t.Context(), waitTimeout, image.Digest))
		}
		s.up.DeleteImage(repository, image.Image)
		for _, peer := range s.Peers {
			assert.NoError(t, s.pull(t.Context(), peer, image))
		}
		rounds.Add(1)
	}
	t.Logf("every peer pulled %d images that only the mesh had", rounds.Load())
}

func TestAPeerWithAnotherSecretGetsNothing(t *testing.T) {
	ctx := t.Context()
	s := prepare(t, netlab.Local(), mesh.Config{Hosts: mesh.Loopback(3)})
	members, stranger := s.Peers[:2], s.Peers[2]
	require.NoError(t, stranger.WriteSecret(secret.Generate()))
	for _, peer := range s.Peers {
		require.NoError(t, peer.Start(ctx))
	}
	require.NoError(t, mesh.AwaitMembers(ctx, waitTimeout, members))
	image := s.up.PushNew(repository, "v1", mib)
	require.NoError(t, s.pull(ctx, members[0], image))
	require.NoError(t, members[1].AwaitImages(ctx, waitTimeout, image.Digest))
	s.up.Fail(testregistry.Down)

	assert.NoError(t, s.pull(ctx, members[1], image))
	assert.Error(t, s.pull(ctx, stranger, image))
	assert.Error(t, stranger.Client(s.up.Address(), repository).Blob(ctx, image.Layers[0]))
	assert.NoError(t, poll.Until(ctx, waitTimeout, func(context.Context) error {
		if !strings.Contains(stranger.Log(), "different mesh secret") {
			return errors.New("the stranger's log does not say why it is alone")
		}
		return nil
	}))
}
