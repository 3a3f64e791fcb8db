package node_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

func (p *peer) pullPlatform(name, platform string) error {
	repo, tag := split(name)
	client := p.client(repo, "")
	client.Platform = platform
	_, err := client.Pull(p.t.Context(), tag)
	return err
}

// without returns the image as a registry has it that lacks some manifests or blobs.
func without(image *testregistry.Image, lacking ...testregistry.Blob) *testregistry.Image {
	isLacking := func(blob testregistry.Blob) bool {
		return slices.ContainsFunc(lacking, func(other testregistry.Blob) bool { return other.Digest == blob.Digest })
	}
	manifests := slices.DeleteFunc(slices.Clone(image.Manifests), isLacking)
	return testregistry.ImageOf(manifests, slices.DeleteFunc(slices.Clone(image.Blobs), isLacking)...)
}

// awaitStored waits until the peer has stored the blobs, which it may finish after it has served them.
func (p *peer) awaitStored(blobs ...testregistry.Blob) {
	p.t.Helper()
	p.await("the pulled content is stored", func() bool {
		return !slices.ContainsFunc(blobs, func(blob testregistry.Blob) bool { return !p.stores(blob.Digest) })
	})
}

// awaitReplicasOf waits for n listed holders, and for the list to say that the replicas have at least these bytes.
func (c *cluster) awaitReplicasOf(image *testregistry.Image, n int, blobs ...testregistry.Blob) {
	c.t.Helper()
	c.await(fmt.Sprintf("%d replicas with all that was pulled", n), func() bool {
		holders := c.listed(image).Holders
		return len(holders) >= n && !slices.ContainsFunc(holders, func(holder string) bool {
			return slices.ContainsFunc(blobs, func(blob testregistry.Blob) bool { return !c.named(holder).stores(blob.Digest) })
		})
	})
}

func TestAVariantPulledLaterIsAddedToTheReplicasWithItsSkippedLayers(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 4)
		image := c.push("v1", spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/amd64/v3", "linux/s390x"}})
		variant, unused := image.Blobs[3:6], image.Blobs[6:9]
		c.peers[0].pull("v1", image)
		puller := c.outside(c.awaitReplicas(image, 3))

		// This runtime has the variant's first layer already. It also reads another platform's manifest and config.
		client := puller.client("team/app", "")
		for _, manifest := range []testregistry.Blob{image.Top(), image.Manifests[1], image.Manifests[2]} {
			_, err := client.Manifest(t.Context(), manifest.Digest)
			require.NoError(t, err)
		}
		for _, blob := range []testregistry.Blob{variant[1], variant[2], unused[2]} {
			require.NoError(t, client.Blob(t.Context(), blob.Digest))
		}
		c.awaitReplicasOf(image, 3, append(variant[:3:3], unused[2])...)
		assert.Zero(t, c.up.Counts().Gets[unused[0].Digest], "reading a config brought its layers")

		c.up.Close()
		puller.crash()
		for _, p := range c.running() {
			require.NoError(t, p.pullPlatform("v1", "linux/amd64/v3"))
		}
	})
}

func TestAnImageIsNotCalledLostWhenOnlyAVariantIs(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2)
		image := c.push("v1", spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/s390x"}})
		require.NoError(t, c.peers[0].pullPlatform("v1", "linux/s390x"))
		c.awaitReplicasOf(image, 2, image.Blobs...)

		c.up.DeleteImage("team/app", image)
		for _, p := range c.peers {
			p.removeBlob(image.Blobs[3].Digest)
		}
		c.awaitReplicas(image, 2)
		c.peers[0].awaitHealthy()
		c.peers[1].pull("v1", image)
	})
}

func TestAnIndexWithAPlatformMissingUpstreamIsKeptForTheOthers(t *testing.T) {
	complete := testregistry.NewImage(spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/arm64"}})
	for name, lacking := range map[string]testregistry.Blob{"manifest": complete.Manifests[1], "layer": complete.Blobs[4]} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T) {
				c := newCluster(t, 4, bothPlatforms)
				image := c.up.Push("team/app", "v1", without(complete, lacking))
				c.peers[0].pull("v1", image)
				holders := c.awaitReplicas(image, 3)
				assert.Equal(t, []string{"linux/arm64"}, c.listed(image).MissingPlatforms)
				assert.Contains(t, c.peers[0].awaitProblem(api.CodePlatformMissing).Message, "(linux/arm64)")
				c.peers[0].awaitHealthy()

				// Once the platform has been pushed, fetching the image again completes it.
				c.up.Push("team/app", "v1", complete)
				_, err := c.named(holders[1]).api.Fetch(t.Context(), api.FetchRequest{Image: c.fullName("v1")})
				require.NoError(t, err)
				c.awaitReplicasOf(image, 3, complete.Blobs...)
				assert.Empty(t, c.listed(image).MissingPlatforms)
			})
		})
	}
}

func TestAnImageThatLacksOneOfItsOwnLayersHasNoReplica(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2)
		complete := testregistry.NewImage(spec{Seed: 1, NoIndex: true})
		image := c.up.Push("team/app", "v1", without(complete, complete.Largest))
		_, err := c.peers[0].api.Fetch(t.Context(), api.FetchRequest{Image: c.fullName("v1")})
		require.ErrorContains(t, err, complete.Largest.Digest.String())
		c.peers[0].awaitProblem(api.CodeIncomplete)
		assert.Empty(t, c.listed(image).Holders)
	})
}

func TestAPlatformIsNotCalledMissingWhenTheEntireImageWasDeleted(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, bothPlatforms)
		image := c.push("v1", spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/arm64"}})
		gate := c.up.Hold(image.Largest.Digest, 10) // the first platform's, so that the second is not fetched yet
		_, err := c.peers[0].client("team/app", "").Resolve(t.Context(), "v1")
		require.NoError(t, err)
		<-gate.Reached()
		c.up.DeleteImage("team/app", image)
		gate.Release()
		c.peers[0].awaitProblem(api.CodeIncomplete)
		assert.Empty(t, c.listed(image).MissingPlatforms)
	})
}

// request asks for the tag and then for each part, in one session, as a client would.
func request(t *testing.T, client *testregistry.Client, parts []*artifact) {
	t.Helper()
	top, err := client.Resolve(t.Context(), "v1")
	require.NoError(t, err, client.Repository)
	require.Equal(t, parts[0].content.Digest, top, client.Repository)
	for _, part := range parts {
		if !part.isManifest {
			require.NoError(t, client.Blob(t.Context(), part.content.Digest), client.Repository)
			continue
		}
		_, err := client.Manifest(t.Context(), part.content.Digest)
		require.NoError(t, err, client.Repository)
		response, err := client.Open(t.Context(), http.MethodHead, "manifests/"+part.content.Digest.String(), nil)
		require.NoError(t, err, client.Repository)
		response.Body.Close()
		require.Equal(t, part.content.MediaType, response.Header.Get("Content-Type"), client.Repository)
	}
}

func TestWhateverWasPulledOfAnOddArtifactPullsWithoutUpstreamAndThePuller(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		const seeds = 40
		c := newCluster(t, 4, replicas(2))
		puller := c.peers[3]
		images, pulled := make([]*testregistry.Image, seeds), make([][]*artifact, seeds)
		repo := func(seed int) string { return fmt.Sprint("seed", seed) }
		for seed := range seeds {
			g := &artifactGenerator{random: rand.New(rand.NewPCG(uint64(seed), 0))}
			var top *artifact
			if g.oneIn(5) {
				top = g.manifest()
			} else {
				top = g.index(0)
			}
			images[seed] = c.up.Push(repo(seed), "v1", top.image())
			top.visit(func(part *artifact) bool {
				wanted := part == top || !g.oneIn(3)
				if wanted {
					pulled[seed] = append(pulled[seed], part)
				}
				return wanted
			})
			request(t, puller.client(repo(seed), ""), pulled[seed])
		}
		for seed, image := range images {
			for _, part := range pulled[seed] {
				puller.awaitStored(part.content)
			}
			c.awaitReplicas(image, 2)
		}

		c.up.Close()
		puller.crash()
		for seed := range seeds {
			request(t, c.peers[seed%3].client(repo(seed), ""), pulled[seed])
		}
	})
}
