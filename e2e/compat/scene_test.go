//go:build e2e

package compat

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/version"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const credential = "alice:secret"

// scene is a registry and a mesh in which each peer has a version of its own.
type scene struct {
	*mesh.Mesh
	t        *testing.T
	upstream *origin.Origin
}

// newScene prepares one peer for each of the versions, and starts none.
func newScene(t *testing.T, versions []version.Version, flags ...string) scene {
	upstream, err := origin.Start(netlab.Local())
	require.NoError(t, err)
	t.Cleanup(upstream.Close)
	peers := mesh.Prepare(t, mesh.Config{Hosts: mesh.Loopback(len(versions)), PlainHTTP: []string{upstream.Address()}, Flags: flags})
	for i, v := range versions {
		peers.Peers[i].Binary = v.Program("kuik-peer")
	}
	return scene{Mesh: peers, t: t, upstream: upstream}
}

func (s scene) name(image origin.Image) string {
	return s.upstream.Address() + "/" + image.Repository + ":" + image.Tag
}

func (s scene) pushPrivate(repository string) origin.Image {
	s.upstream.Restrict(repository, credential)
	return s.upstream.PushNew(repository, "v1", mib)
}

func (s scene) pull(peer *mesh.Peer, image origin.Image, credential string) error {
	client := peer.Client(s.upstream.Address(), image.Repository)
	client.Login = credential
	return client.Expect(s.t.Context(), image.Tag, image.Digest)
}

// checkPrivate fails unless the peer serves the image to its credential, and refuses its tag and its layer to others.
func (s scene) checkPrivate(peer *mesh.Peer, image origin.Image) {
	s.t.Helper()
	require.NoError(s.t, s.pull(peer, image, credential), "through %s", peer)
	for _, stranger := range []string{"", "alice:wrong"} {
		client := peer.Client(s.upstream.Address(), image.Repository)
		client.Login = stranger
		_, tagErr := client.Resolve(s.t.Context(), image.Tag)
		for _, err := range []error{tagErr, client.Blob(s.t.Context(), image.Layers[0])} {
			assert.GreaterOrEqual(s.t, testregistry.StatusOf(err), http.StatusBadRequest, "%s answers %q with: %v", peer, stranger, err)
		}
	}
}

// command runs one version's kuik-peer against a peer of any version.
func (s scene) command(v version.Version, peer *mesh.Peer, arguments ...string) result {
	s.t.Helper()
	arguments = append(arguments, "--addr", peer.StatusAddress, "--secret-file", peer.SecretFile)
	return newShell(s.t, netlab.Local()).run(v.Program("kuik-peer"), arguments...)
}

func (s scene) succeed(v version.Version, peer *mesh.Peer, arguments ...string) string {
	s.t.Helper()
	ran := s.command(v, peer, arguments...)
	require.Zero(s.t, ran.exitCode, "%q of %s against %s: %s%s", arguments, v.Name, peer, ran.stdout, ran.stderr)
	return ran.stdout
}

// awaitListed waits until each of the peers lists the image as wanted. An image that is not listed is the zero api.Image.
func (s scene) awaitListed(peers []*mesh.Peer, image origin.Image, wanted func(api.Image) bool) {
	s.t.Helper()
	for _, peer := range peers {
		await(s.t, func(ctx context.Context) error {
			listed, err := peer.API.Images(ctx)
			if err != nil {
				return err
			}
			var row api.Image
			if i := slices.IndexFunc(listed.Images, func(row api.Image) bool { return row.Digest == image.Digest.String() }); i >= 0 {
				row = listed.Images[i]
			}
			if len(listed.Silent) > 0 || !wanted(row) {
				return fmt.Errorf("%s lists %s as %+v, with no response from %v", peer, image.Repository, row, listed.Silent)
			}
			return nil
		})
	}
}

func absent(row api.Image) bool { return row.Digest == "" }

func heldBy(peers []*mesh.Peer) func(api.Image) bool {
	return func(row api.Image) bool {
		return !slices.ContainsFunc(peers, func(peer *mesh.Peer) bool { return !slices.Contains(row.Holders, peer.Name) })
	}
}

func pinnedWith(replicas int) func(api.Image) bool {
	return func(row api.Image) bool { return row.Pinned && row.Wanted == replicas && len(row.Holders) >= replicas }
}

// restart stops a peer in good order and starts another version on its data directory.
func (s scene) restart(peer *mesh.Peer, v version.Version) {
	s.t.Helper()
	require.NoError(s.t, peer.Process().Signal(syscall.SIGTERM))
	require.NoError(s.t, peer.Process().Wait(waitTimeout))
	peer.Binary = v.Program("kuik-peer")
	require.NoError(s.t, s.Start(s.t.Context()))
	s.awaitVersion(peer, v)
}

func (s scene) awaitVersion(peer *mesh.Peer, v version.Version) {
	s.t.Helper()
	await(s.t, func(ctx context.Context) error {
		status, err := peer.API.Status(ctx)
		if err == nil && status.Version != v.Name {
			return fmt.Errorf("%s runs %s, not %s", peer, status.Version, v.Name)
		}
		return err
	})
}
