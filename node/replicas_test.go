package node_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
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
		puller := c.outside(c.awaitCopies(image, 3))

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
		c.awaitCopies(image, 2)
		c.peers[0].awaitHealthy()
		c.peers[1].pull("v1", image)
	})
}

func TestAnIndexWithAPlatformMissingUpstreamIsKeptForTheOthers(t *testing.T) {
	whole := testregistry.NewImage(spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/arm64"}})
	for name, lacking := range map[string]testregistry.Blob{"manifest": whole.Manifests[1], "layer": whole.Blobs[4]} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T) {
				c := newCluster(t, 4, bothPlatforms)
				image := c.up.Push("team/app", "v1", without(whole, lacking))
				c.peers[0].pull("v1", image)
				holders := c.awaitCopies(image, 3)
				assert.Equal(t, []string{"linux/arm64"}, c.listed(image).MissingPlatforms)
				assert.Contains(t, c.peers[0].awaitProblem(api.CodePlatformMissing).Message, "(linux/arm64)")
				c.peers[0].awaitHealthy()

				// Once the platform has been pushed, fetching the image again completes it.
				c.up.Push("team/app", "v1", whole)
				_, err := c.named(holders[1]).api.Fetch(t.Context(), api.FetchRequest{Image: c.fullName("v1")})
				require.NoError(t, err)
				c.awaitReplicasOf(image, 3, whole.Blobs...)
				assert.Empty(t, c.listed(image).MissingPlatforms)
			})
		})
	}
}

func TestAnImageThatLacksOneOfItsOwnLayersHasNoReplica(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2)
		whole := testregistry.NewImage(spec{Seed: 1, NoIndex: true})
		image := c.up.Push("team/app", "v1", without(whole, whole.Largest))
		_, err := c.peers[0].api.Fetch(t.Context(), api.FetchRequest{Image: c.fullName("v1")})
		require.ErrorContains(t, err, whole.Largest.Digest.String())
		c.peers[0].awaitProblem(api.CodeIncomplete)
		assert.Empty(t, c.listed(image).Holders)
	})
}

func TestAPlatformIsNotCalledMissingWhenTheWholeImageWasDeleted(t *testing.T) {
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

// artifact is a generated manifest or index, with all that it lists.
type artifact struct {
	content  testregistry.Blob
	platform *v1.Platform
	// isManifest is whether clients ask for it under /manifests/.
	isManifest bool
	// absent is set if the registry does not have it, and embedded if its descriptor does.
	absent, embedded, foreign bool
	parts                     []*artifact
}

func (a *artifact) descriptor() v1.Descriptor {
	descriptor := v1.Descriptor{MediaType: a.content.MediaType, Digest: a.content.Digest, Size: a.content.Size, Platform: a.platform}
	if a.embedded {
		descriptor.Data = a.content.Bytes()
	}
	if a.foreign {
		descriptor.URLs = []string{"https://layers.example/" + a.content.Digest.Encoded()}
	}
	return descriptor
}

// artifactGenerator makes images and artifacts that are odd, but valid under the OCI image specification.
type artifactGenerator struct {
	*rand.Rand
	made []*artifact // blobs and manifests that a later manifest may list again
}

func (g *artifactGenerator) oneIn(n int) bool { return g.IntN(n) == 0 }

func (g *artifactGenerator) pick(choices ...string) string { return choices[g.IntN(len(choices))] }

func (g *artifactGenerator) content(mediaType string, data []byte) testregistry.Blob {
	blob := testregistry.NewBlob(mediaType, data)
	if g.oneIn(6) {
		blob.Digest = digest.SHA512.FromBytes(data)
	}
	return blob
}

func (g *artifactGenerator) blob() *artifact {
	if len(g.made) > 0 && g.oneIn(6) {
		// The same bytes again as a layer, which may be those of a manifest.
		earlier := g.made[g.IntN(len(g.made))].content
		earlier.MediaType = "application/octet-stream"
		return &artifact{content: earlier}
	}
	data := []byte(strings.Repeat(fmt.Sprint(g.Uint64()), []int{0, 1, 40, 2000}[g.IntN(4)]))
	mediaType := g.pick(v1.MediaTypeImageLayerGzip, "application/wasm", "application/vnd.cncf.helm.chart.content.v1.tar+gzip", "text/html")
	blob := &artifact{content: g.content(mediaType, data)}
	switch g.IntN(8) {
	case 0:
		blob.embedded = len(data) > 0
		blob.absent = blob.embedded && g.oneIn(2)
	case 1:
		blob.foreign = true
		blob.absent = len(data) > 0 && g.oneIn(2)
	default:
		g.made = append(g.made, blob)
	}
	return blob
}

func (g *artifactGenerator) manifest() *artifact {
	made := &artifact{isManifest: true}
	for range 1 + g.IntN(4) {
		made.parts = append(made.parts, g.blob())
	}
	mediaType := g.pick(v1.MediaTypeImageManifest, "application/vnd.docker.distribution.manifest.v2+json")
	document := v1.Manifest{
		Versioned: specs.Versioned{SchemaVersion: 2}, Config: made.parts[0].descriptor(), Layers: []v1.Descriptor{},
		Annotations: map[string]string{"unique": fmt.Sprint(g.Uint64())},
	}
	if mediaType != v1.MediaTypeImageManifest || g.oneIn(2) {
		document.MediaType = mediaType
	}
	for _, layer := range made.parts[1:] {
		document.Layers = append(document.Layers, layer.descriptor())
	}
	body, _ := json.Marshal(document) // it holds nothing that can fail
	made.content = g.content(mediaType, body)
	g.made = append(g.made, made)
	return made
}

func (g *artifactGenerator) entry(depth int) *artifact {
	var entry *artifact
	switch g.IntN(8) {
	case 0:
		// BuildKit's cache lists layers in an index.
		entry = &artifact{content: g.content(v1.MediaTypeImageLayerGzip, fmt.Append(nil, g.Uint64()))}
	case 1:
		entry = g.index(depth + 1)
	default:
		entry = g.manifest()
	}
	entry.absent = entry.isManifest && g.oneIn(7)
	platform := g.pick("", "linux/amd64", "linux/amd64", "linux/amd64/v3", "linux/arm/v6", "windows/amd64", "wasip1/wasm", "unknown/unknown")
	if fields := strings.Split(platform+"/", "/"); platform != "" {
		entry.platform = &v1.Platform{OS: fields[0], Architecture: fields[1], Variant: fields[2]}
	}
	return entry
}

func (g *artifactGenerator) index(depth int) *artifact {
	made := &artifact{isManifest: true}
	document := v1.Index{
		Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: v1.MediaTypeImageIndex, Manifests: []v1.Descriptor{},
		Annotations: map[string]string{"unique": fmt.Sprint(g.Uint64())},
	}
	for range g.IntN(max(5-2*depth, 1)) {
		entry := g.entry(depth)
		made.parts = append(made.parts, entry)
		document.Manifests = append(document.Manifests, entry.descriptor())
	}
	body, _ := json.Marshal(document) // it holds nothing that can fail
	made.content = g.content(document.MediaType, body)
	return made
}

// visit calls found for all that the registry has of the artifact, each manifest before its parts, and goes into those for which it returns true.
func (a *artifact) visit(found func(*artifact) bool) {
	if a.absent || !found(a) {
		return
	}
	for _, part := range a.parts {
		part.visit(found)
	}
}

func (a *artifact) image() *testregistry.Image {
	var manifests, blobs []testregistry.Blob
	// The parts of an absent manifest are pushed too, since another manifest may list them.
	var collect func(*artifact)
	collect = func(part *artifact) {
		for _, inner := range part.parts {
			collect(inner)
		}
		switch {
		case part.absent:
		case part.isManifest:
			manifests = append(manifests, part.content)
		default:
			blobs = append(blobs, part.content)
		}
	}
	collect(a)
	return testregistry.ImageOf(manifests, blobs...)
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
			g := &artifactGenerator{Rand: rand.New(rand.NewPCG(uint64(seed), 0))}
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
			c.awaitCopies(image, 2)
		}

		c.up.Close()
		puller.crash()
		for seed := range seeds {
			request(t, c.peers[seed%3].client(repo(seed), ""), pulled[seed])
		}
	})
}
