package upstream

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	hostnet "github.com/kuik-mesh/kuik-mesh/internal/network"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

func TestMain(m *testing.M) {
	// The fuzzing engine leaves a signal handler behind.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("os/signal.NotifyContext.func1"))
}

const annCredential = "ann:p:with@odd/chars"

var (
	anonymous oci.Credential
	ann       = oci.Credential{Username: "ann", Password: "p:with@odd/chars"}
	bob       = oci.Credential{Username: "bob", Password: "bobs-password"}
	image     = testregistry.NewImage(testregistry.Spec{Seed: 1})
)

// newClient returns a client that can dial nothing but 127.0.0.1, whatever the
// test or the environment says.
func newClient(t *testing.T, config Config) *Client {
	t.Helper()
	client, err := New(config)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	client.timeouts.backoff = time.Millisecond
	client.network.guard.dial = func(ctx context.Context, address string, permit func(netip.AddrPort) error) (net.Conn, error) {
		if host, _, _ := net.SplitHostPort(address); host != "127.0.0.1" {
			return nil, fmt.Errorf("the test has no route to %s", address)
		}
		return hostnet.System{}.Dial(ctx, address, permit)
	}
	return client
}

func startRegistry(t *testing.T, options testregistry.Options) *testregistry.Registry {
	t.Helper()
	up, err := testregistry.Start(options)
	require.NoError(t, err)
	t.Cleanup(up.Close)
	up.Push("a/b", "v1", image)
	return up
}

// setUp starts a registry that has image as a/b:v1, and a client that may use it.
func setUp(t *testing.T, quirks testregistry.Quirk) (*testregistry.Registry, *Client, ref.Repository) {
	up := startRegistry(t, testregistry.Options{Quirks: quirks})
	return up, newClient(t, Config{Insecure: []string{up.Address(), up.StorageAddress()}}), repoAt(up.Address())
}

func repoAt(address string) ref.Repository { return ref.Repository{Registry: address, Path: "a/b"} }

// script serves what no registry at hand would, and returns its address.
func script(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func scripted(t *testing.T, handler http.HandlerFunc, others ...string) (*Client, ref.Repository) {
	address := script(t, handler)
	return newClient(t, Config{Insecure: append(others, address)}), repoAt(address)
}

func sendManifest(w http.ResponseWriter) {
	w.Header().Set("Content-Type", image.Top().MediaType)
	w.Header().Set("Docker-Content-Digest", image.Digest.String())
	_, _ = w.Write(image.Top().Bytes())
}

// pull fetches and verifies everything under the tag v1.
func pull(ctx context.Context, c *Client, repo ref.Repository, credential oci.Credential) (digest.Digest, error) {
	top, err := c.Resolve(ctx, repo, credential, "v1")
	if err != nil {
		return "", err
	}
	for queue := []manifest.Descriptor{{Digest: top.Digest}}; len(queue) > 0; queue = queue[1:] {
		body, err := c.OpenManifest(ctx, repo, credential, queue[0].Digest)
		if err != nil {
			return "", err
		}
		text, _ := io.ReadAll(body)
		parsed, err := manifest.Parse(body.MediaType, text)
		if err != nil {
			return "", err
		}
		queue = append(queue, parsed.Children...)
		for _, blob := range parsed.Blobs {
			content, err := readBlob(ctx, c, repo, credential, blob.Digest, 0)
			if err != nil {
				return "", err
			}
			if size, err := c.StatBlob(ctx, repo, credential, blob.Digest); err != nil {
				return "", err
			} else if size != blob.Size || blob.Digest.Algorithm().FromBytes(content) != blob.Digest {
				return "", fmt.Errorf("wrong size or bytes for %s", blob.Digest)
			}
		}
	}
	return top.Digest, nil
}

func readBlob(ctx context.Context, c *Client, repo ref.Repository, credential oci.Credential, d digest.Digest,
	offset int64) ([]byte, error) {
	body, err := c.OpenBlob(ctx, repo, credential, d, offset)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}
