//go:build e2e

package compat

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/surface"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/version"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const registry = "registry.example"

// observedPeer is a mesh of one that holds one image. A single peer gives the same answers in every run.
type observedPeer struct {
	t        *testing.T
	found    surface.Surface
	peer     *mesh.Peer
	upstream *origin.Origin
	image    origin.Image
	cli      recorder
	client   *http.Client
}

func TestCompatSurfaceRunningPeer(t *testing.T) {
	compareSurfaces(t, func(t *testing.T, observed, release version.Version) surface.Surface {
		registries := origin.StartNamed(t, registry)
		registries.SetRateLimit(registry, 90, 100) // without it, two metrics have no series
		binary := observed.Program("kuik-peer")
		peer := mesh.Run(t, mesh.Config{
			Binary: binary, Hosts: mesh.Loopback(1), Zones: []string{"a"}, PlainHTTP: registries.Names(), Env: registries.Env(),
			Flags: []string{"--replicas", "1"},
		}).Peers[0]
		o := observedPeer{t: t, found: surface.Surface{}, peer: peer, upstream: registries.At[registry]}
		o.client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: waitTimeout}
		o.image = o.upstream.PushNew("app", "v1", 1000)
		o.cli = recorder{
			shell: newShell(t, netlab.Local()), found: o.found, binary: binary,
			flags: []string{"--addr", peer.StatusAddress, "--secret-file", peer.SecretFile},
		}
		o.cli.succeed("pull registry.example/app:v1 --pin -o json")
		o.recordPullEndpoint()
		o.recordStatusPort(release)
		o.recordCommands()
		o.recordFailingCommands()
		return o.found
	})
}

func (o observedPeer) send(method, url string, header http.Header) (*http.Response, []byte) {
	request, err := http.NewRequestWithContext(o.t.Context(), method, url, nil)
	require.NoError(o.t, err)
	request.Header = header
	response, err := o.client.Do(request)
	require.NoError(o.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(o.t, err)
	return response, body
}

func (o observedPeer) recordStatusPort(release version.Version) {
	base := "http://" + o.peer.StatusAddress
	paths, err := surface.Paths(release.Source)
	require.NoError(o.t, err)
	require.NoError(o.t, o.found.AddRoutes(o.t.Context(), "the status port", o.client, base, paths))
	// The Go types of node/api have the fields of the other routes, whose content depends on timing.
	for _, path := range []string{"/status", "/status/images", "/v1/pins", "/v1/nonce"} {
		_, body := o.send(http.MethodGet, base+path, nil)
		require.NoError(o.t, o.found.AddJSON("GET "+path, body))
	}
	_, scrape := o.send(http.MethodGet, base+"/metrics", nil)
	require.NoError(o.t, o.found.AddMetrics(string(scrape), "version"))
}

// recordPullEndpoint asks for each route of the OCI distribution specification, by rewritten name and as a mirror.
func (o observedPeer) recordPullEndpoint() {
	o.upstream.PushNew("private", "v1", 1000)
	o.upstream.Restrict("private", "alice:secret")
	placeholders := strings.NewReplacer(
		"MANIFEST", o.image.Digest.String(), "LAYER", o.image.Layers[0].String(), "ABSENT", digest.FromString("absent").String())
	record := func(method, path string, header http.Header) {
		response, body := o.send(method, "http://"+o.peer.Endpoint+placeholders.Replace(path), header)
		name := strings.TrimSpace(fmt.Sprintf("%s %s %s", method, path, header.Get("Range")))
		o.found["status of "+name] = strconv.Itoa(response.StatusCode)
		for key := range response.Header {
			o.found["header "+key+" of "+name] = ""
		}
		if method == http.MethodGet && strings.Contains(response.Header.Get("Content-Type"), "json") {
			require.NoError(o.t, o.found.AddJSON(name, body))
		}
	}
	const app = "/v2/" + registry + "/app/"
	for _, path := range []string{
		"/v2/", app + "manifests/v1", app + "manifests/MANIFEST", app + "blobs/LAYER", app + "tags/list", app + "tags/list?n=1",
		app + "referrers/MANIFEST", app + "manifests/absent", app + "blobs/ABSENT", app + "blobs/malformed",
		"/v2/app/manifests/v1?ns=" + registry, "/v2/app/blobs/LAYER?ns=" + registry, "/v2/" + registry + "/private/manifests/v1",
	} {
		record(http.MethodGet, path, nil)
		record(http.MethodHead, path, nil)
	}
	record(http.MethodGet, app+"blobs/LAYER", http.Header{"Range": {"bytes=10-19"}})
	record(http.MethodPost, app+"blobs/uploads/", nil)
	record(http.MethodPut, app+"manifests/v2", nil)
	record(http.MethodDelete, app+"manifests/MANIFEST", nil)
}

func (o observedPeer) recordCommands() {
	o.cli.record("status --without zone=a -o json", "")
	o.cli.record("doctor registry.example/app:v1 --host-root . -o json", "")
	o.cli.record("evict registry.example/app:v1", "of a pinned image")
	for _, line := range []string{
		"status --wait 1m -o json", "images -o json", "token -o json", "drain --cancel -o json",
		"export registry.example/app:v1 -f app.tar -o json", "unpin registry.example/app:v1 -o json",
		"evict registry.example/app:v1 -o json", "import app.tar -o json",
	} {
		o.cli.succeed(line)
	}
}

func (o observedPeer) recordFailingCommands() {
	o.cli.record("pull registry.example/app:absent", "")
	o.cli.record("import absent.tar", "")

	stranger := o.cli
	wrongSecret := filepath.Join(o.cli.shell.home, "wrong.secret")
	require.NoError(o.t, os.WriteFile(wrongSecret, secret.Generate(), 0o600))
	stranger.flags = []string{"--addr", o.peer.StatusAddress}
	stranger.record("evict --all", "without the secret")
	stranger.flags = append(stranger.flags, "--secret-file", wrongSecret)
	stranger.record("drain --cancel", "with a wrong secret")

	o.upstream.Fail(testregistry.Hang)
	o.cli.record("pull registry.example/other:v1 --timeout 200ms", "from a registry that does not respond")
	o.peer.Kill()
	o.cli.record("images", "after the peer has stopped")
}
