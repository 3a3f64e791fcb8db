//go:build e2e

package clients

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/tools"
)

var peerBinary string

func TestMain(m *testing.M) { os.Exit(mesh.Main(m, &peerBinary)) }

// upstream is a docker-registry that the test can push to.
type upstream struct {
	*tools.Registry
	dir    string
	tokens *tokenService // nil for plain HTTP without credentials
	http   *http.Transport
}

func startUpstream(t *testing.T, host *netlab.Host, tokens *tokenService) *upstream {
	t.Helper()
	u := &upstream{dir: filepath.Join(mesh.Dir(t), "registry"), tokens: tokens, http: &http.Transport{DialContext: host.DialContext}}
	t.Cleanup(u.http.CloseIdleConnections)
	var settings []string
	if tokens != nil {
		settings = tokens.registrySettings()
		cert, err := x509.ParseCertificate(tokens.cert)
		require.NoError(t, err)
		u.http.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
		u.http.TLSClientConfig.RootCAs.AddCert(cert)
	}
	var err error
	u.Registry, err = tools.StartRegistry(t.Context(), host, u.dir, settings...)
	require.NoError(t, err)
	t.Cleanup(u.Kill)
	return u
}

func (u *upstream) url() string {
	if u.tokens == nil {
		return "http://" + u.Address
	}
	return "https://" + u.Address
}

// program is a runnable image that prints a message found nowhere but in its last layer.
type program struct {
	message     string
	digest      digest.Digest
	secretLayer digest.Digest
	image       v1.Image
}

func newProgram(t *testing.T) program {
	t.Helper()
	path, err := exec.LookPath("busybox")
	require.NoError(t, err)
	busybox, err := os.ReadFile(path)
	require.NoError(t, err)
	p := program{message: "hello from " + rand.Text()}
	last := layerOf(t, "message", []byte(p.message))
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Entrypoint: []string{"/busybox", "cat", "/message"}},
	})
	require.NoError(t, err)
	p.image, err = mutate.AppendLayers(image, layerOf(t, "busybox", busybox), last)
	require.NoError(t, err)
	p.digest, p.secretLayer = digestOf(t, p.image), digestOf(t, last)
	return p
}

func layerOf(t *testing.T, file string, content []byte) v1.Layer {
	t.Helper()
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	require.NoError(t, writer.WriteHeader(&tar.Header{Name: file, Mode: 0o755, Size: int64(len(content))}))
	_, err := writer.Write(content)
	require.NoError(t, err)
	require.NoError(t, writer.Close())
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil })
	require.NoError(t, err)
	return layer
}

func digestOf(t *testing.T, content interface{ Digest() (v1.Hash, error) }) digest.Digest {
	t.Helper()
	hash, err := content.Digest()
	require.NoError(t, err)
	return digest.Digest(hash.String())
}

// push stores an image or index under "repository:tag".
func (u *upstream) push(t *testing.T, tagged string, content remote.Taggable) {
	t.Helper()
	tag, err := name.NewTag(u.Address+"/"+tagged, name.Insecure)
	require.NoError(t, err)
	owner := &authn.Basic{Username: alice.user, Password: alice.password}
	require.NoError(t, remote.Push(tag, content, remote.WithTransport(u.http), remote.WithAuth(owner), remote.WithContext(t.Context())))
}

// deleteBlob leaves the repository's manifests listing a blob that it does not have.
func (u *upstream) deleteBlob(t *testing.T, repository string, d digest.Digest) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodDelete, u.url()+"/v2/"+repository+"/blobs/"+d.String(), nil)
	require.NoError(t, err)
	response, err := u.http.RoundTrip(request)
	require.NoError(t, err)
	defer response.Body.Close()
	require.Equal(t, http.StatusAccepted, response.StatusCode)
}
