package download_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	blobPort = 7442
)

// scene is a cluster with one image upstream, under the tag "v1".
type scene struct {
	*nodetest.Cluster
	t     *testing.T
	image *testregistry.Image
	layer testregistry.Blob
}

func run(t *testing.T, layers []int64, test func(*testing.T, *scene)) {
	t.Helper()
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		image := c.Push("v1", testregistry.NewImage(testregistry.Spec{Layers: layers, NoIndex: true}))
		test(t, &scene{Cluster: c, t: t, image: image, layer: image.Largest})
	})
}

// add starts peers that make no further replicas, so that all traffic is that of pulls. A bandwidth of 0 is unlimited.
func (s *scene) add(n int, bandwidth int64, adjust ...func(*nodetest.Options)) []*nodetest.Peer {
	s.t.Helper()
	peers := s.AddPeers(n, append(adjust, nodetest.Replicas(1))...)
	for _, p := range peers {
		limit(p.Host, bandwidth)
	}
	return peers
}

// addHolders starts peers that have the image.
func (s *scene) addHolders(n int, bandwidth int64, adjust ...func(*nodetest.Options)) []*nodetest.Peer {
	s.t.Helper()
	holders := s.add(n, 0, adjust...)
	for _, p := range holders {
		_, err := p.Pull("v1", "")
		require.NoError(s.t, err)
	}
	s.Await("they hold the image", func() bool { return len(s.Holders(s.image)) == n })
	time.Sleep(6 * time.Second) // their records reach the others, and the coordinator no longer takes any for busy
	for _, p := range holders {
		limit(p.Host, bandwidth)
	}
	s.Upstream.ResetCounts()
	return holders
}

func limit(host *memnet.Host, bandwidth int64) {
	host.SetLink(memnet.Link{Latency: 250 * time.Microsecond, Bandwidth: bandwidth})
}

// timeFor is how long the image takes at a rate.
func (s *scene) timeFor(rate int64) time.Duration {
	return time.Duration(s.image.Size) * time.Second / time.Duration(rate)
}

// copies is how often upstream has sent the image.
func (s *scene) copies() float64 {
	return float64(s.Upstream.Counts().BlobBytes) / float64(s.image.Size)
}

// start begins a pull on each peer. wait returns how long the slowest took.
func (s *scene) start(tag string, peers ...*nodetest.Peer) (wait func() time.Duration) {
	began := time.Now()
	took := make([]time.Duration, len(peers))
	var pulls sync.WaitGroup
	for i, p := range peers {
		pulls.Go(func() {
			_, err := p.Pull(tag, "")
			assert.NoError(s.t, err, p.Name)
			took[i] = time.Since(began)
		})
	}
	return func() time.Duration {
		pulls.Wait()
		s.t.Logf("pulls took %v, with %.3f upstream copies", took, s.copies())
		return slices.Max(took)
	}
}

func (s *scene) pull(peers ...*nodetest.Peer) time.Duration { return s.start("v1", peers...)() }

// startChain is start for peers that begin one after the other, and so read from each other in that order.
func (s *scene) startChain(peers ...*nodetest.Peer) (waits []func() time.Duration) {
	for _, p := range peers {
		waits = append(waits, s.start("v1", p))
		time.Sleep(100 * time.Millisecond)
	}
	return waits
}

// runtime returns a client that has read the manifest, and has yet to ask for a blob.
func (s *scene) runtime(p *nodetest.Peer) *testregistry.Client {
	s.t.Helper()
	client := p.Client(nodetest.Path, "")
	top, err := client.Resolve(s.t.Context(), "v1")
	require.NoError(s.t, err)
	_, err = client.Manifest(s.t.Context(), top)
	require.NoError(s.t, err)
	return client
}

// open requests the entire layer. The runtime reads no more of it than the test does.
func (s *scene) open(client *testregistry.Client) io.Reader {
	s.t.Helper()
	response, err := client.Open(s.t.Context(), http.MethodGet, "blobs/"+s.layer.Digest.String(), nil)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { response.Body.Close() })
	return response.Body
}

func (s *scene) assertLayer(body io.Reader) {
	s.t.Helper()
	verifier := s.layer.Digest.Verifier()
	_, err := io.Copy(verifier, body)
	assert.NoError(s.t, err)
	assert.True(s.t, verifier.Verified())
}

func (s *scene) assertRange(client *testregistry.Client, start, end int64) {
	s.t.Helper()
	header := http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", start, end-1)}}
	response, err := client.Open(s.t.Context(), http.MethodGet, "blobs/"+s.layer.Digest.String(), header)
	if !assert.NoError(s.t, err) {
		return
	}
	defer response.Body.Close()
	got, err := io.ReadAll(response.Body)
	assert.NoError(s.t, err)
	want, _ := io.ReadAll(io.LimitReader(s.layer.Reader(start), end-start))
	assert.True(s.t, bytes.Equal(want, got), "the bytes from %d to %d are wrong", start, end)
}

// awaitStored waits until the peers have the layer, and no download or hold on it is left.
func (s *scene) awaitStored(peers ...*nodetest.Peer) {
	s.t.Helper()
	for _, p := range peers {
		s.Await(p.Name+" has stored the layer", func() bool {
			return p.Blobs.Has(s.layer.Digest, s.layer.Size) && p.Fetcher.Downloads() == 0 && !p.Blobs.Reading(s.layer.Digest)
		})
	}
}

// problem returns the message of the peer's first problem with one of these codes, or "".
func (s *scene) problem(p *nodetest.Peer, codes ...api.Code) string {
	status, _ := nodetest.Get[api.Status](s.t, p.StatusPort, "/status")
	for _, problem := range status.Problems {
		if slices.Contains(codes, problem.Code) {
			return problem.Message
		}
	}
	return ""
}

// reporting names the peers that have a problem with this code.
func (s *scene) reporting(code api.Code, peers []*nodetest.Peer) (names []string) {
	for _, p := range peers {
		if s.problem(p, code) != "" {
			names = append(names, p.Name)
		}
	}
	return names
}

// readTogether has each runtime read the layer, and returns how long the slowest took.
func (s *scene) readTogether(clients ...*testregistry.Client) time.Duration {
	began := time.Now()
	var reads sync.WaitGroup
	for _, client := range clients {
		reads.Go(func() { assert.NoError(s.t, client.Blob(s.t.Context(), s.layer.Digest)) })
	}
	reads.Wait()
	s.t.Logf("reads took %v, with %.3f upstream copies", time.Since(began), s.copies())
	return time.Since(began)
}
