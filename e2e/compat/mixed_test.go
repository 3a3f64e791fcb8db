//go:build e2e

package compat

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/version"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// mixedMesh has two peers of each version. In each step, content or a command starts at the version from.
type mixedMesh struct {
	scene
	from, to version.Version
}

func TestCompatMixedMesh(t *testing.T) {
	version.EachDirection(t, func(t *testing.T, from, to version.Version) {
		// With the default timeout, a busy machine makes peers pass each other over, which looks like a protocol fault.
		s := newScene(t, []version.Version{from, from, to, to}, "--replicas", "2", "--peer-timeout", "10s")
		require.NoError(t, s.Start(t.Context()))
		for _, step := range []struct {
			name string
			run  func(mixedMesh)
		}{
			{"Rollout", mixedMesh.rollout},
			{"PrivateImage", mixedMesh.privateImage},
			{"MovedTag", mixedMesh.movedTag},
			{"PinAndEvict", mixedMesh.pinAndEvict},
			{"OtherCommands", mixedMesh.otherCommands},
		} {
			t.Run(step.name, func(t *testing.T) {
				m := mixedMesh{scene: s, from: from, to: to}
				m.t = t
				m.upstream.Fail(testregistry.Healthy)
				step.run(m)
			})
		}
	})
}

// rollout has the other peers join a download that the first has begun.
func (m mixedMesh) rollout() {
	const size = 16 * mib
	image := m.upstream.PushNew("rollout", "v1", size)
	m.upstream.SetRate(8 * mib)
	defer m.upstream.SetRate(0)
	gate := m.upstream.Hold(image.Layers[0], size/8)
	defer gate.Release()

	var pulls errgroup.Group
	pulls.Go(func() error { return m.pull(m.Peers[0], image, "") })
	await(m.t, func(context.Context) error {
		select {
		case <-gate.Reached():
			return nil
		default:
			return errors.New("the download has not begun")
		}
	})
	for _, peer := range m.Peers[1:] {
		pulls.Go(func() error { return m.pull(peer, image, "") })
	}
	gate.Release()
	require.NoError(m.t, pulls.Wait())
	// A layer of this size may come in several ranges, so its bytes are counted and not its requests.
	assert.InEpsilon(m.t, size, m.upstream.Counts().BlobBytes, 0.01, "bytes from upstream")
}

func (m mixedMesh) awaitReplicas(image origin.Image) {
	m.t.Helper()
	m.awaitListed(m.Peers, image, func(row api.Image) bool { return row.Name == m.name(image) && len(row.Holders) >= 2 })
}

func (m mixedMesh) privateImage() {
	image := m.pushPrivate("private")
	require.NoError(m.t, m.pull(m.Peers[0], image, credential))
	m.awaitReplicas(image)
	m.upstream.Fail(testregistry.Down)
	for _, peer := range m.Peers {
		m.checkPrivate(peer, image)
	}
}

func (m mixedMesh) movedTag() {
	before := m.upstream.PushNew("moving", "latest", mib)
	require.NoError(m.t, m.pull(m.Peers[2], before, ""))
	m.awaitReplicas(before)
	after := m.upstream.PushNew("moving", "latest", mib)
	require.NoError(m.t, m.pull(m.Peers[0], after, ""))
	m.awaitReplicas(after)
	m.upstream.Fail(testregistry.Down)
	for _, peer := range m.Peers {
		await(m.t, func(context.Context) error { return m.pull(peer, after, "") })
	}
}

// pinAndEvict gives each command to a peer of the other version.
func (m mixedMesh) pinAndEvict() {
	image := m.upstream.PushNew("pinned", "v1", mib)
	m.succeed(m.to, m.Peers[0], "pull", m.name(image), "--pin", "--replicas", "4")
	m.awaitListed(m.Peers, image, pinnedWith(4))
	refused := m.command(m.from, m.Peers[2], "evict", m.name(image))
	assert.Equal(m.t, 1, refused.exitCode)
	assert.Contains(m.t, refused.stderr, "pinned")

	m.succeed(m.from, m.Peers[2], "unpin", m.name(image))
	m.awaitListed(m.Peers, image, func(row api.Image) bool { return !absent(row) && !row.Pinned })
	m.succeed(m.to, m.Peers[0], "evict", m.name(image))
	m.awaitListed(m.Peers, image, absent)
	for _, peer := range m.Peers {
		await(m.t, func(context.Context) error {
			if !errors.Is(peer.CheckBlob(image.Layers[0]), fs.ErrNotExist) {
				return fmt.Errorf("%s still has the layer", peer)
			}
			return nil
		})
	}
}

func (m mixedMesh) otherCommands() {
	image, archive := m.upstream.PushNew("exported", "v1", mib), filepath.Join(m.t.TempDir(), "image.tar")
	peer := m.Peers[2]
	m.succeed(m.from, peer, "pull", m.name(image))
	m.succeed(m.from, peer, "doctor", m.name(image), "--host-root", m.t.TempDir())
	assert.Contains(m.t, m.succeed(m.from, peer, "images"), m.name(image))
	status := m.succeed(m.from, peer, "status", "--wait", "50s")
	for _, name := range mesh.Names(m.Peers) {
		assert.Contains(m.t, status, name)
	}

	m.succeed(m.from, peer, "export", m.name(image), "-f", archive)
	m.succeed(m.from, peer, "evict", m.name(image))
	m.awaitListed(m.Peers, image, absent)
	m.upstream.Fail(testregistry.Down)
	m.succeed(m.to, m.Peers[0], "import", archive)
	assert.NoError(m.t, m.pull(peer, image, ""))

	m.succeed(m.from, peer, "drain")
	m.succeed(m.from, peer, "drain", "--cancel")
}

// The peers of one version die one after the other with upstream down, so only repair can bring the images to the other version.
func TestCompatRepairAcrossVersions(t *testing.T) {
	version.EachDirection(t, func(t *testing.T, from, to version.Version) {
		t.Parallel()
		s := newScene(t, []version.Version{from, from, to, to}, "--replicas", "2", "--repair-delay", "1s")
		dying, surviving := s.Peers[:2], s.Peers[2:]
		for _, peer := range dying {
			require.NoError(t, peer.Start(t.Context()))
		}
		require.NoError(t, mesh.AwaitMembers(t.Context(), waitTimeout, dying))
		public, private := s.upstream.PushNew("public", "v1", mib), s.pushPrivate("private")
		require.NoError(t, s.pull(dying[0], public, ""))
		require.NoError(t, s.pull(dying[0], private, credential))
		images := []origin.Image{public, private}
		for _, image := range images {
			s.awaitListed(dying, image, heldBy(dying))
		}

		s.upstream.Fail(testregistry.Down)
		require.NoError(t, s.Start(t.Context()))
		for i, peer := range dying {
			peer.Kill()
			alive := s.Peers[i+1:]
			require.NoError(t, mesh.AwaitMembers(t.Context(), waitTimeout, alive))
			for _, image := range images {
				s.awaitListed(alive, image, func(row api.Image) bool { return len(row.Holders) >= 2 })
			}
		}
		for _, peer := range surviving {
			require.NoError(t, peer.CheckBlob(public.Layers[0]))
			require.NoError(t, peer.CheckBlob(private.Layers[0]))
			assert.NoError(t, s.pull(peer, public, ""))
			s.checkPrivate(peer, private)
		}
	})
}
