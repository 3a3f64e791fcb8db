package sim

import (
	"fmt"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

const (
	manifestSize = 2 << 10
	// upstreamTimeout is how long a client waits for a registry that does not respond.
	upstreamTimeout = 30 * time.Second
)

type blob struct {
	digest   string
	size     int64
	manifest bool
}

// image is a tag, and the digests that it has had upstream.
type image struct {
	scenario.Image
	// repo is the key that placement hashes.
	repo     string
	versions []*version
	// tag is the mesh's record of the tag. The alternatives do not use it.
	tag tag
}

func (i *image) current() *version { return i.versions[len(i.versions)-1] }

type version struct {
	image  *image
	number int
	// blobs are the manifest and then the layers.
	blobs []*blob
	size  int64
}

func (v *version) manifest() *blob       { return v.blobs[0] }
func (v *version) layers() []*blob       { return v.blobs[1:] }
func (v *version) digest() digest.Digest { return digest.Digest(v.manifest().digest) }

func (w *world) addImages() {
	shared := map[string]*blob{}
	for _, spec := range w.scenario.Images {
		i := &image{Image: spec, repo: scenario.Repository(spec.Name)}
		// Holders from a live mesh were placed by hashing the real repository, so keep that key for them.
		// Other images get a different placement with each seed.
		if len(spec.Holders) == 0 {
			i.repo = fmt.Sprint(i.repo, "#", w.seed)
		}
		layers := make([]*blob, len(spec.Layers))
		for at, layer := range spec.Layers {
			if layer.Name == "" {
				layers[at] = w.newBlob(layer.Size, "own", spec.Name, at)
				continue
			}
			if shared[layer.Name] == nil {
				shared[layer.Name] = w.newBlob(layer.Size, "shared", layer.Name, 0)
			}
			layers[at] = shared[layer.Name]
		}
		w.addVersion(i, layers)
		w.images = append(w.images, i)
	}
}

func (w *world) newBlob(size int64, kind, owner string, number int) *blob {
	return &blob{digest: fmt.Sprint(w.seed, ":", kind, ":", number, ":", owner), size: size}
}

func (w *world) addVersion(i *image, layers []*blob) {
	manifest := w.newBlob(manifestSize, "manifest", i.Name, len(i.versions))
	manifest.manifest = true
	v := &version{image: i, number: len(i.versions), blobs: append([]*blob{manifest}, layers...)}
	for _, b := range v.blobs {
		v.size += b.size
	}
	i.versions = append(i.versions, v)
}

func (w *world) push(i *image) {
	layers := slices.Clone(i.current().layers())
	last := len(layers) - 1
	layers[last] = w.newBlob(layers[last].size, "pushed", i.Name, len(i.versions))
	w.addVersion(i, layers)
}
