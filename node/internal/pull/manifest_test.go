package pull_test

import (
	"bytes"
	"fmt"
	"io"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/oci/endpoint"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	mib       = 1 << 20
	largeSize = 3 * mib
)

// pushLarge pushes an image whose only manifest has about size bytes.
func pushLarge(c *nodetest.Cluster, tag string, size int) *testregistry.Image {
	config := testregistry.NewBlob(v1.MediaTypeImageConfig, []byte(`{"os":"linux","architecture":"amd64"}`))
	body := fmt.Appendf(nil, `{"schemaVersion":2,"config":{"digest":%q,"size":%d},"annotations":{%q:%q}}`,
		config.Digest, config.Size, tag, strings.Repeat("x", size))
	return c.Push(tag, testregistry.ImageOf([]testregistry.Blob{testregistry.NewBlob(v1.MediaTypeImageManifest, body)}, config))
}

// openAll returns once each caller has its response, of which it has read nothing.
func openAll(t *testing.T, p *nodetest.Peer, names []ref.Image) []endpoint.Manifest {
	t.Helper()
	responses := make([]endpoint.Manifest, len(names))
	var callers sync.WaitGroup
	for i, name := range names {
		callers.Go(func() {
			var err error
			responses[i], err = p.Backend.Manifest(t.Context(), endpoint.Caller{Session: fmt.Sprint(i)}, name, false)
			assert.NoError(t, err)
		})
	}
	callers.Wait()
	for _, response := range responses {
		require.NotNil(t, response.Stream)
		t.Cleanup(func() { response.Stream.Close() })
	}
	return responses
}

func assertDelivers(t *testing.T, image *testregistry.Image, response endpoint.Manifest) {
	t.Helper()
	body, err := io.ReadAll(response.Stream)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(image.Top().Bytes(), body))
}

func memory() runtime.MemStats {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools of buffers
	runtime.ReadMemStats(&stats)
	return stats
}

func TestManyCallersOfOneLargeManifestDoNotEachReadItIntoMemory(t *testing.T) {
	for name, maxSize := range map[string]int64{"stored": 64 * mib, "larger than the cache": 2 * mib} {
		t.Run(name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				p := c.Add(nodetest.MaxSize(maxSize))
				image := pushLarge(c, "v1", largeSize)
				var names []ref.Image
				for range 20 {
					names = append(names, nodetest.Tagged("v1"), ref.Image{Repository: nodetest.Repository(), Digest: image.Digest})
				}
				for _, state := range []string{"cold", "warm"} {
					before := memory().TotalAlloc
					responses := openAll(t, p, names)
					assert.Less(t, memory().TotalAlloc-before, uint64(len(names)*largeSize/2), state)
					assertDelivers(t, image, responses[0])
					assertDelivers(t, image, responses[len(names)-1])
				}
				assert.LessOrEqual(t, c.Upstream.Counts().ManifestGets, 3)
			})
		})
	}
}

func TestSlowReadersOfDifferentLargeManifestsHoldNoCopiesAndBlockNobody(t *testing.T) {
	for name, quirks := range map[string]testregistry.Quirk{"resolved with HEAD": 0, "resolved with GET": testregistry.NoManifestHead} {
		t.Run(name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				p := c.Add()
				c.Upstream.SetQuirks(quirks)
				var names []ref.Image
				var images []*testregistry.Image
				for i := range 8 {
					images = append(images, pushLarge(c, fmt.Sprint("v", i), largeSize))
					names = append(names, nodetest.Tagged(fmt.Sprint("v", i)))
				}
				before, began := memory().HeapAlloc, time.Now()
				responses := openAll(t, p, names)
				assert.Less(t, time.Since(began), 5*time.Second)
				assert.Less(t, memory().HeapAlloc, before+uint64(len(names)*largeSize/2))
				time.Sleep(time.Minute)
				for i, response := range responses {
					assertDelivers(t, images[i], response)
				}
			})
		})
	}
}

func TestWithoutRoomOnDiskSlowReadersDelayOnlyOtherLargeManifestsAndNotForLong(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(nodetest.MaxSize(2 * mib))
		pushLarge(c, "a", largeSize)
		pushLarge(c, "b", largeSize)
		third := pushLarge(c, "c", largeSize)
		c.Push("small", nodetest.NewImage(1))
		slow := openAll(t, p, []ref.Image{nodetest.Tagged("a"), nodetest.Tagged("b")})
		began := time.Now()

		var small sync.WaitGroup
		small.Go(func() {
			time.Sleep(time.Second)
			_, err := p.Pull("small", "")
			assert.NoError(t, err)
			assert.Less(t, time.Since(began), 2*time.Second)
		})
		assertDelivers(t, third, openAll(t, p, []ref.Image{nodetest.Tagged("c")})[0])
		assert.InDelta(t, 10, time.Since(began).Seconds(), 1)
		small.Wait()
		time.Sleep(time.Second)
		_, err := io.ReadAll(slow[0].Stream)
		assert.ErrorContains(t, err, "has not read it")
	})
}

func TestALargeManifestUnderAnIndexIsPulledAndItsBlobsAreAuthorizedInAnOutage(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		large := pushLarge(c, "child", mib)
		index := fmt.Appendf(nil, `{"schemaVersion":2,"manifests":[{"mediaType":%q,"digest":%q,"size":%d,`+
			`"platform":{"os":"linux","architecture":"amd64"}}]}`, v1.MediaTypeImageManifest, large.Digest, large.Top().Size)
		manifests := []testregistry.Blob{large.Top(), testregistry.NewBlob(v1.MediaTypeImageIndex, index)}
		image := c.Push("v1", testregistry.ImageOf(manifests, large.Blobs...))
		for _, fault := range []testregistry.Fault{testregistry.Healthy, testregistry.Down} {
			c.Upstream.Fail(fault)
			got, err := p.Pull("v1", "")
			require.NoError(t, err)
			assert.Equal(t, image.Digest, got)
			time.Sleep(time.Second)
		}
	})
}

func TestAManifestThatCannotBeReadInTheMiddleOfAPullIsAnError(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		image := c.Push("v1", nodetest.NewImage(1, nodetest.Platform, "linux/arm64"))
		caller := endpoint.Caller{Session: "runtime"}
		_, err := p.Backend.Manifest(t.Context(), caller, nodetest.Tagged("v1"), false)
		require.NoError(t, err)
		c.Upstream.Fail(testregistry.Fault(503))
		child := ref.Image{Repository: nodetest.Repository(), Digest: image.Manifests[0].Digest}
		_, err = p.Backend.Manifest(t.Context(), caller, child, false)
		require.Error(t, err)
	})
}
