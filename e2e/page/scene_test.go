//go:build e2e

package page

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const (
	kib, mib    = 1 << 10, 1 << 20
	waitTimeout = time.Minute
	hub         = "hub.example"
	ours        = "registry.example"
)

var peerBinary string

func TestMain(m *testing.M) { os.Exit(mesh.Main(m, &peerBinary)) }

// scene is a mesh and its two registries.
type scene struct {
	testing.TB
	*mesh.Mesh
	up *origin.Named
}

func prepare(t testing.TB, peers int, flags ...string) scene {
	t.Helper()
	up := origin.StartNamed(t, hub, ours)
	return scene{t, mesh.Prepare(t, mesh.Config{
		Binary: peerBinary, Hosts: mesh.Loopback(peers), Zones: []string{"eu-1a", "eu-1b", "eu-1c"}, PlainHTTP: up.Names(), Env: up.Env(),
		Flags: append([]string{"--repair-delay", "1h", "--max-size", "256MiB"}, flags...),
	}), up}
}

func start(t testing.TB, peers int, flags ...string) scene {
	t.Helper()
	s := prepare(t, peers, flags...)
	require.NoError(t, s.Start(t.Context()))
	return s
}

func pageOf(peer *mesh.Peer) string { return "http://" + peer.StatusAddress + "/" }

func split(name string) (registry, repository, tag string) {
	registry, rest, _ := strings.Cut(name, "/")
	repository, tag, _ = strings.Cut(rest, ":")
	return registry, repository, tag
}

func (s scene) push(name string, size int64) origin.Image {
	registry, repository, tag := split(name)
	return s.up.At[registry].PushNew(repository, tag, size)
}

func (s scene) tryPull(peer *mesh.Peer, name string) error {
	registry, repository, tag := split(name)
	_, err := peer.Client(registry, repository).Pull(s.Context(), tag)
	return err
}

func (s scene) pull(peer *mesh.Peer, name string) {
	s.Helper()
	require.NoError(s, s.tryPull(peer, name))
}

func (s scene) pin(namespace string, copies int, names ...string) {
	s.Helper()
	set := api.PinSet{Owner: "namespace/" + namespace}
	for _, name := range names {
		set.Pins = append(set.Pins, api.Pin{Image: name, Copies: copies})
	}
	_, err := s.Peers[0].API.SetPins(s.Context(), set)
	require.NoError(s, err)
}
