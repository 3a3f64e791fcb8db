package node_test

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"testing"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// fill pulls an image of one layer as appN:v1, and waits until it has a replica and its pull is over.
func (p *peer) fill(n int, size int64, shared ...testregistry.Blob) *testregistry.Image {
	p.t.Helper()
	name := fmt.Sprintf("app%d:v1", n)
	image := p.push(name, spec{Seed: n, Layers: []int64{size}, NoIndex: true, Shared: shared})
	p.pullAndSettle(name, image)
	p.awaitReplicas(image, 1)
	return image
}

// pullAndSettle waits until the pull no longer protects the image.
func (p *peer) pullAndSettle(name string, image *testregistry.Image) {
	p.t.Helper()
	const pulls = `kuik_pulls_total{answered_by="upstream"}`
	before := p.metric(pulls)
	p.pull(name, image)
	p.await("the pull is over", func() bool { return p.metric(pulls) > before })
}

func TestTheLeastRecentlyUsedAreEvictedAndSharedLayersStay(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, maxSize(8*mib))
		p := c.peers[0]
		base := testregistry.NewImage(spec{Seed: 99, Layers: []int64{mib}}).Largest
		images := []*testregistry.Image{p.fill(0, 2*mib, base), p.fill(1, 2*mib, base), p.fill(2, 2*mib, base)}
		p.pullAndSettle("app0:v1", images[0])
		images = append(images, p.fill(3, 2*mib, base))

		_, used := p.files()
		assert.LessOrEqual(t, used, int64(8*mib))
		assert.False(t, p.stores(images[1].Largest.Digest))
		assert.Empty(t, c.listed(images[1]).Name)
		p.awaitHealthy()
		c.up.Close()
		for _, n := range []int{0, 2, 3} {
			p.pull(fmt.Sprintf("app%d:v1", n), images[n])
		}
	})
}

func TestWhatDoesNotFitIsPassedThroughAndEvictsNothing(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, maxSize(4*mib))
		p := c.peers[0]
		small := p.fill(0, 2*mib)
		p.pull("huge:v1", c.push("huge:v1", spec{Seed: 1, Layers: []int64{6 * mib, 3 * mib}}))
		p.awaitProblem("NoRoom")
		_, used := p.files()
		assert.LessOrEqual(t, used, int64(4*mib))
		assert.Len(t, c.listed(small).Holders, 1)
	})
}

func TestPinnedImagesStayAndSaySoWhenTheyDoNotFit(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, maxSize(5*mib))
		p := c.peers[0]
		p.pin("cli", api.Pin{Image: c.fullName("app0:v1")}, api.Pin{Image: c.fullName("app1:v1")})
		first := p.fill(0, 3*mib)
		p.pull("app1:v1", c.push("app1:v1", spec{Seed: 1, Layers: []int64{3 * mib}}))
		assert.Contains(t, p.awaitProblem("PinnedImagesDoNotFit").Message, "app1")
		c.up.Close()
		p.pull("app0:v1", first)
	})
}

func TestASmallPeerHandsALargeImageToOthers(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, replicas(2))
		small := c.add(maxSize(2 * mib))
		c.awaitFormed()
		image := c.push("v1", spec{Seed: 1, Layers: []int64{4 * mib}})
		small.pull("v1", image)
		assert.Equal(t, []string{"n0", "n1"}, c.awaitReplicas(image, 2))
		c.up.Close()
		small.pull("v1", image)
		small.awaitHealthy()
	})
}

func TestAFullPeerLosesNoImageWhileOthersHaveRoom(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, replicas(1))
		small := c.add(maxSize(5 * mib))
		c.awaitFormed()
		var images []*testregistry.Image
		for n := range 5 {
			images = append(images, small.fill(n, 3*mib/2))
		}
		c.up.Close()
		for n, image := range images {
			c.peers[0].pull(fmt.Sprintf("app%d:v1", n), image)
		}
		_, used := small.files()
		assert.LessOrEqual(t, used, int64(5*mib))
	})
}

func TestASurplusReplicaGoesOnlyOnceTheWantedOnesConfirm(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, replicas(1), maxSize(1<<40)) // so large that it ranks first for everything
		large, small := c.peers[0], c.add(maxSize(5*mib))
		c.awaitFormed()
		confirmed, unconfirmed := large.fill(0, 2*mib), large.fill(1, 2*mib)
		small.pullAndSettle("app1:v1", unconfirmed)
		small.pullAndSettle("app0:v1", confirmed)
		require.Len(t, c.awaitReplicas(confirmed, 2), 2)

		// The large peer's replica status still says that it has the older image, but it cannot confirm that.
		c.up.DeleteImage("app1", unconfirmed)
		large.cfg.BackgroundRate = 16 * kib
		large.stop()
		large.start()
		c.awaitFormed()
		require.NoError(t, os.Remove(large.blobPath(unconfirmed.Largest.Digest)))
		third := small.fill(2, 2*mib)
		assert.True(t, small.stores(third.Largest.Digest))
		assert.True(t, small.stores(unconfirmed.Largest.Digest), "the last replica was evicted")
		assert.False(t, small.stores(confirmed.Largest.Digest))
	})
}

func TestALoweredQuotaIsFollowed(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, replicas(1))
		p := c.peers[0]
		images := []*testregistry.Image{p.fill(0, 2*mib), p.fill(1, 2*mib), p.fill(2, 2*mib)}
		c.up.Close()
		p.stop()
		maxSize(3 * mib)(&p.cfg)
		p.start()
		c.await("it shrinks", func() bool { _, used := p.files(); return used <= 3*mib })
		assert.False(t, slices.ContainsFunc(images, func(image *testregistry.Image) bool { return len(c.listed(image).Holders) == 0 }),
			"an image was lost")
	})
}

func TestFreeSpaceIsLeftForTheKubelet(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, func(cfg *node.Config) { cfg.MinFree = node.Size{Percent: 100} })
		p, image := c.peers[0], c.push("v1", spec{Seed: 1})
		p.pull("v1", image)
		assert.False(t, p.stores(image.Largest.Digest))
		assert.Contains(t, p.awaitProblem("DiskLow").Cure, "--min-free")
	})
}

func TestNothingIsEvictedForALayerThatDoesNotExist(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, maxSize(8*mib))
		p := c.peers[0]
		kept := p.fill(0, 4*mib)
		c.push("v1", spec{Seed: 1, Layers: []int64{10},
			Listed: []v1.Descriptor{{MediaType: "layer", Digest: digest.FromString("nothing"), Size: 6 * mib}}})
		_, err := p.try("v1", "")
		assert.Equal(t, http.StatusNotFound, testregistry.StatusOf(err))
		assert.Len(t, c.listed(kept).Holders, 1)
	})
}

func TestALayerFalselyListedAsEmptyIsAProblem(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		p := c.peers[0]
		stored := p.fill(0, kib).Largest
		c.push("v1", spec{Seed: 1, Listed: []v1.Descriptor{{MediaType: "layer", Digest: stored.Digest}}})
		_, err := p.try("v1", "")
		require.NotZero(t, testregistry.StatusOf(err))
		assert.Contains(t, p.awaitProblem("Incomplete").Message, "as empty")
	})
}
