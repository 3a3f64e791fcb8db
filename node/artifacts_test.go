package node_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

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
	random *rand.Rand
	made   []*artifact // blobs and manifests that a later manifest may list again
}

func (g *artifactGenerator) oneIn(n int) bool { return g.random.IntN(n) == 0 }

func (g *artifactGenerator) pick(choices ...string) string {
	return choices[g.random.IntN(len(choices))]
}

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
		earlier := g.made[g.random.IntN(len(g.made))].content
		earlier.MediaType = "application/octet-stream"
		return &artifact{content: earlier}
	}
	data := []byte(strings.Repeat(fmt.Sprint(g.random.Uint64()), []int{0, 1, 40, 2000}[g.random.IntN(4)]))
	mediaType := g.pick(v1.MediaTypeImageLayerGzip, "application/wasm", "application/vnd.cncf.helm.chart.content.v1.tar+gzip", "text/html")
	blob := &artifact{content: g.content(mediaType, data)}
	switch g.random.IntN(8) {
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
	for range 1 + g.random.IntN(4) {
		made.parts = append(made.parts, g.blob())
	}
	mediaType := g.pick(v1.MediaTypeImageManifest, "application/vnd.docker.distribution.manifest.v2+json")
	document := v1.Manifest{
		Versioned: specs.Versioned{SchemaVersion: 2}, Config: made.parts[0].descriptor(), Layers: []v1.Descriptor{},
		Annotations: map[string]string{"unique": fmt.Sprint(g.random.Uint64())},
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
	switch g.random.IntN(8) {
	case 0:
		// BuildKit's cache lists layers in an index.
		entry = &artifact{content: g.content(v1.MediaTypeImageLayerGzip, fmt.Append(nil, g.random.Uint64()))}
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
		Annotations: map[string]string{"unique": fmt.Sprint(g.random.Uint64())},
	}
	for range g.random.IntN(max(5-2*depth, 1)) {
		entry := g.entry(depth)
		made.parts = append(made.parts, entry)
		document.Manifests = append(document.Manifests, entry.descriptor())
	}
	body, _ := json.Marshal(document) // it holds nothing that can fail
	made.content = g.content(document.MediaType, body)
	return made
}

// visit calls found for all that the registry has of the artifact, each manifest before its parts.
// It descends only into the manifests for which it returns true.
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
