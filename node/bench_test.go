package node_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// benchMesh returns a registry, and a function that makes a client of the nth peer.
func benchMesh(b *testing.B, peers, replicas int) (*testregistry.Registry, func(n int, repo string) *testregistry.Client) {
	b.Helper()
	up, err := testregistry.Start(testregistry.Options{})
	require.NoError(b, err)
	b.Cleanup(up.Close)
	cfg := node.DefaultConfig()
	cfg.MeshListen, cfg.MinFree, cfg.Replicas, cfg.ScrubRate = "127.0.0.1:0", node.Size{}, replicas, 0
	cfg.SecretFile, cfg.Upstream.Insecure = filepath.Join(b.TempDir(), "secret"), []string{up.Address()}
	require.NoError(b, os.WriteFile(cfg.SecretFile, secret.Generate(), 0o600))
	var addresses []string
	var all []*node.Peer
	for n := range peers {
		cfg.Name, cfg.DataDir = fmt.Sprint("n", n), b.TempDir()
		peer, err := node.Open(cfg)
		require.NoError(b, err)
		server := httptest.NewServer(peer.Registry())
		b.Cleanup(func() { server.Close(); peer.Release() })
		cfg.Join, addresses, all = append(cfg.Join, peer.MeshAddress()), append(addresses, server.Listener.Addr().String()), append(all, peer)
	}
	for _, peer := range all {
		require.Eventually(b, func() bool { return len(peer.Peers()) == peers }, eventually, 10*time.Millisecond)
	}
	return up, func(n int, repo string) *testregistry.Client {
		return &testregistry.Client{Address: addresses[n%peers], Repository: up.Prefix() + "/" + repo}
	}
}

func discardBlob(b *testing.B, client *testregistry.Client, blob testregistry.Blob) {
	b.Helper()
	response, err := client.Open(b.Context(), http.MethodGet, "blobs/"+blob.Digest.String(), nil)
	require.NoError(b, err)
	defer response.Body.Close()
	n, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, response.Body, make([]byte, 256*kib))
	require.NoError(b, err)
	require.Equal(b, blob.Size, n)
}

func BenchmarkASmallImageThatNobodyHas(b *testing.B) {
	up, client := benchMesh(b, 6, 3)
	for n := 0; b.Loop(); n++ {
		repo := fmt.Sprint("tiny", n)
		up.Push(repo, "v1", testregistry.NewImage(spec{Seed: n, Layers: []int64{4 * kib}}))
		_, err := client(n, repo).Pull(b.Context(), "v1")
		require.NoError(b, err)
	}
}

func BenchmarkALocalHit(b *testing.B) {
	up, client := benchMesh(b, 1, 1)
	layer := up.Push("app", "v1", testregistry.NewImage(spec{Layers: []int64{64 * mib}})).Largest
	_, err := client(0, "app").Pull(b.Context(), "v1")
	require.NoError(b, err)
	b.SetBytes(layer.Size)
	for b.Loop() {
		discardBlob(b, client(0, "app"), layer)
	}
}

func BenchmarkPeerToPeer(b *testing.B) {
	up, client := benchMesh(b, 2, 1)
	b.SetBytes(64 * mib)
	for n := 0; b.Loop(); n++ {
		b.StopTimer()
		layer := up.Push("app", "v1", testregistry.NewImage(spec{Seed: n, Layers: []int64{64 * mib}})).Largest
		_, err := client(0, "app").Pull(b.Context(), "v1")
		require.NoError(b, err)
		b.StartTimer()
		discardBlob(b, client(1, "app"), layer)
	}
}
