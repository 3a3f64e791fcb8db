//go:build e2e

package clients

import (
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// importArchive returns the only image of an archive, once its replicas exist.
func importArchive(t *testing.T, peer *mesh.Peer, path string) api.Image {
	t.Helper()
	out, err := peer.Command(bounded(t), "import", path, "-o", "json")
	require.NoError(t, err)
	var imported api.Images
	require.NoError(t, json.Unmarshal([]byte(out), &imported))
	require.Len(t, imported.Images, 1)
	return imported.Images[0]
}

func TestArchivesOfSkopeoRunWithTheRegistryKilled(t *testing.T) {
	_, hosts := mesh.Hosts(t, 3)
	up := startUpstream(t, hosts[0], nil)
	m := mesh.Run(t, mesh.Config{Binary: peerBinary, Hosts: hosts[1:], PlainHTTP: []string{up.Address}})
	importer, other, dir := m.Peers[0], m.Peers[1], t.TempDir()
	apps := map[string]program{"docker-archive": newProgram(t), "oci-archive": newProgram(t)}
	for format, app := range apps {
		up.push(t, format+":v1", app.image)
		name := up.Address + "/" + format + ":v1"
		_, err := runIn(t, dir, importer, anonymous, "skopeo", "--insecure-policy", "copy", "--src-tls-verify=false",
			"docker://"+name, format+":"+format+".tar:"+name)
		require.NoError(t, err)
		// These are the options that RKE2 publishes with, but for the level.
		_, err = runIn(t, dir, importer, anonymous, "zstd", "-T0", "--long=25", format+".tar")
		require.NoError(t, err)
	}
	up.Kill()

	daemon := startContainerd(t, other)
	for format, app := range apps {
		t.Run(format, func(t *testing.T) {
			path, from := filepath.Join(dir, format+".tar"), target{up, format}
			imported := importArchive(t, importer, path+".zst")
			assert.Len(t, imported.Holders, 2)
			assert.Equal(t, app.message, containerd{peer: other, daemon: daemon}.pullAndRun(t, from, ":v1", anonymous))
			for _, c := range clientsOf(t, other) {
				got, err := c.pull(t, from, ":v1", anonymous)
				require.NoError(t, err, c.name)
				assert.Equal(t, digest.Digest(imported.Digest), got, c.name)
			}
			assert.Equal(t, imported.Digest, importArchive(t, other, path).Digest, "on another peer, and without compression")

			_, err := daemon.Ctr(bounded(t), format, "images", "import", "--no-unpack", path)
			require.NoError(t, err)
			listed, err := daemon.Ctr(bounded(t), format, "images", "list")
			require.NoError(t, err)
			assert.Contains(t, listed, imported.Digest, "containerd gives the archive the same digest")
		})
	}
}

func TestAnExportOfOnePlatformImportsIntoAMeshThatKeepsTwo(t *testing.T) {
	const here, elsewhere = "linux/" + runtime.GOARCH, "linux/s390x"
	_, hosts := mesh.Hosts(t, 3)
	up := startUpstream(t, hosts[0], nil)
	app := newProgram(t)
	entry := func(image v1.Image, platform string) mutate.IndexAddendum {
		return mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{
			Platform: &v1.Platform{OS: "linux", Architecture: strings.TrimPrefix(platform, "linux/")},
		}}
	}
	index := mutate.AppendManifests(empty.Index, entry(app.image, here), entry(newProgram(t).image, elsewhere))
	up.push(t, "team/app:v1", index)
	m := mesh.Run(t, mesh.Config{
		Binary: peerBinary, Hosts: hosts[1:], PlainHTTP: []string{up.Address}, Flags: []string{"--platform", here, "--platform", elsewhere},
	})
	importer, other := m.Peers[0], m.Peers[1]
	daemon := startContainerd(t, other)
	name, path := up.Address+"/team/app:v1", filepath.Join(t.TempDir(), "export.tar")
	_, err := daemon.Ctr(bounded(t), "source", "content", "fetch", "--plain-http", "--platform", here, name)
	require.NoError(t, err)
	_, err = daemon.Ctr(bounded(t), "source", "images", "export", "--platform", here, path, name)
	require.NoError(t, err)
	up.Kill()

	complete, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path+".cut", complete[:len(complete)/2], 0o600))
	_, err = importer.Command(bounded(t), "import", path+".cut")
	require.ErrorContains(t, err, "cut short")

	imported := importArchive(t, importer, path)
	assert.Equal(t, digestOf(t, index).String(), imported.Digest)
	assert.Len(t, imported.Holders, 2)
	assert.Equal(t, []string{elsewhere}, imported.MissingPlatforms)
	importer.Kill()
	assert.Equal(t, app.message, containerd{peer: other, daemon: daemon}.pullAndRun(t, target{up, "team/app"}, ":v1", anonymous))
}
