//go:build e2e

package clients

import (
	"runtime"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
)

func TestContainerdRunsAnImageWithTheRegistryKilled(t *testing.T) {
	for form, mirror := range map[string]bool{"rewritten name": false, "hosts.toml mirror": true} {
		t.Run(form, func(t *testing.T) {
			_, hosts := mesh.Hosts(t, 3)
			up := startUpstream(t, hosts[0], nil)
			app, from := newProgram(t), target{up, "team/app"}
			platform := v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: runtime.GOARCH}}
			index := mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: app.image, Descriptor: platform})
			up.push(t, "team/app:v1", index)
			m := mesh.Run(t, mesh.Config{Binary: peerBinary, Hosts: hosts[1:], PlainHTTP: []string{up.Address}})
			a, b := m.Peers[0], m.Peers[1]

			assert.Equal(t, app.message, containerd{a, startContainerd(t, a), mirror}.pullAndRun(t, from, ":v1", anonymous))
			require.NoError(t, b.AwaitImages(t.Context(), time.Minute, digestOf(t, index)))
			up.Kill()
			assert.Equal(t, app.message, containerd{b, startContainerd(t, b), mirror}.pullAndRun(t, from, ":v1", anonymous))
		})
	}
}

func TestEveryClientPullsWithTheRegistryKilled(t *testing.T) {
	_, hosts := mesh.Hosts(t, 3)
	up := startUpstream(t, hosts[0], nil)
	m := mesh.Run(t, mesh.Config{Binary: peerBinary, Hosts: hosts[1:], PlainHTTP: []string{up.Address}, Flags: []string{"--replicas", "1"}})

	// Each client is the first to ask for one image, and later reads the others' too.
	apps := map[target]program{}
	for i, c := range clientsOf(t, m.Peers[0]) {
		app, from := newProgram(t), target{up, "team/app-" + string(rune('a'+i))}
		up.push(t, from.repository+":v1", app.image)
		got, err := c.pull(t, from, ":v1", anonymous)
		require.NoError(t, err, c.name)
		require.Equal(t, app.digest, got, c.name)
		apps[from] = app
	}
	for _, app := range apps {
		require.NoError(t, m.Peers[1].AwaitImages(t.Context(), time.Minute, app.digest))
	}
	up.Kill()
	for _, c := range clientsOf(t, m.Peers[1]) {
		t.Run(c.name, func(t *testing.T) {
			for from, app := range apps {
				for _, reference := range []string{":v1", "@" + app.digest.String()} {
					got, err := c.pull(t, from, reference, anonymous)
					require.NoError(t, err)
					assert.Equal(t, app.digest, got)
				}
			}
		})
	}
}
