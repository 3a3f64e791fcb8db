package dockersave

import (
	"encoding/json"
	"slices"

	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/opencontainers/image-spec/specs-go"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
)

// encodeManifest writes the same bytes as 'ctr images import', so that an image has one digest in the
// mesh and on a node that loaded the same archive. Any change here changes the digests that users have pinned.
func encodeManifest(config v1.Descriptor, layers []v1.Descriptor) (mediaType string, body []byte, err error) {
	config.MediaType = string(types.DockerConfigJSON)
	manifest := v1.Manifest{
		Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: string(types.DockerManifestSchema2), Config: config, Layers: layers,
	}
	// Docker's manifest has no media type for zstd. containerd labels such a layer as gzip, which misleads other
	// clients.
	if slices.ContainsFunc(layers, func(layer v1.Descriptor) bool { return layer.MediaType == v1.MediaTypeImageLayerZstd }) {
		manifest = withOCITypes(manifest)
	}
	body, err = json.Marshal(manifest)
	return manifest.MediaType, body, err
}

func withOCITypes(manifest v1.Manifest) v1.Manifest {
	manifest.MediaType = v1.MediaTypeImageManifest
	manifest.Config.MediaType = v1.MediaTypeImageConfig
	manifest.Layers = slices.Clone(manifest.Layers)
	for i, layer := range manifest.Layers {
		switch types.MediaType(layer.MediaType) {
		case types.DockerUncompressedLayer:
			manifest.Layers[i].MediaType = v1.MediaTypeImageLayer
		case types.DockerLayer:
			manifest.Layers[i].MediaType = v1.MediaTypeImageLayerGzip
		case types.DockerForeignLayer:
			manifest.Layers[i].MediaType = string(types.OCIRestrictedLayer)
		}
	}
	return manifest
}
