// Package dockersave makes registry manifests for the images of a classic 'docker save' archive, which has none.
//
// Layers stay as the archive has them. Compressing them would take long, and
// would make digests depend on the compressor's version. That, and its handling
// of hard links and untagged images, rules out go-containerregistry's tarball.Image.
package dockersave

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/google/go-containerregistry/pkg/compression"
	registry "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/oci/layout/internal/decompress"
	"github.com/kuik-mesh/kuik-mesh/oci/layout/internal/tarindex"
)

// ListFile is the file that lists a classic archive's images.
const ListFile = "manifest.json"

// maxJSONSize bounds the list and each config. containerd has the same limit for the list.
const maxJSONSize = 20 << 20

// Image is one image of the archive.
type Image struct {
	// Tags are as the archive spells them. There may be none.
	Tags      []string
	MediaType string
	Manifest  []byte
	// Blobs are the config and the layers that the archive has.
	Blobs map[digest.Digest]tarindex.File
}

type converter struct {
	files *tarindex.Index
	// layers caches the result for each layer, so that one that many images share is read only once.
	layers map[tarindex.File]layer
}

type layer struct {
	digest, diffID digest.Digest
	compression    compression.Compression
}

// Convert checks every config and layer that the list names, and returns the images in its order.
func Convert(files *tarindex.Index) ([]Image, error) {
	c := converter{files: files, layers: map[tarindex.File]layer{}}
	_, text, err := c.readJSON(ListFile)
	if err != nil {
		return nil, err
	}
	var list tarball.Manifest
	if err := json.Unmarshal(text, &list); err != nil {
		return nil, fmt.Errorf("its %s is unreadable (%w); copy the archive again", ListFile, err)
	}
	images := make([]Image, len(list))
	for i, saved := range list {
		images[i], err = c.convert(saved)
		if err != nil {
			return nil, fmt.Errorf("image %d of %d, %.200q: %w", i+1, len(list), strings.Join(saved.RepoTags, " "), err)
		}
	}
	return images, nil
}

func (c converter) readJSON(name string) (tarindex.File, []byte, error) {
	file, found := c.files.Find(name)
	if !found {
		return file, nil, missingError(name)
	}
	if file.Size > maxJSONSize {
		return file, nil, fmt.Errorf("%.200q has %d bytes, and the limit is %d", name, file.Size, maxJSONSize)
	}
	text, err := io.ReadAll(c.files.Open(file))
	return file, text, err
}

func missingError(name string) error {
	return fmt.Errorf("the archive lacks %.200q; copy or save it again", name)
}

func damagedError(name string) error {
	return fmt.Errorf("%.200q is damaged: it does not match the digest in its name; copy the archive again", name)
}

func (c converter) convert(saved tarball.Descriptor) (Image, error) {
	configFile, configText, err := c.readJSON(saved.Config)
	if err != nil {
		return Image{}, err
	}
	config := v1.Descriptor{Digest: digest.FromBytes(configText), Size: configFile.Size}
	if named, ok := digestInName(saved.Config, ".json"); ok && named != config.Digest {
		return Image{}, damagedError(saved.Config)
	}
	parsed, err := registry.ParseConfigFile(bytes.NewReader(configText))
	if err != nil {
		return Image{}, fmt.Errorf("its config %.200q is unreadable (%w); save the image again", saved.Config, err)
	}
	diffIDs := parsed.RootFS.DiffIDs
	if len(diffIDs) != len(saved.Layers) {
		return Image{}, fmt.Errorf("%s lists %d layers and the config %d; copy or save the archive again", ListFile, len(saved.Layers),
			len(diffIDs))
	}

	blobs := map[digest.Digest]tarindex.File{config.Digest: configFile}
	layers := make([]v1.Descriptor, len(diffIDs))
	for i, name := range saved.Layers {
		file, found := c.files.Find(name)
		source := saved.LayerSources[diffIDs[i]]
		switch {
		case found:
			// A foreign layer that is in the archive becomes an ordinary one, so that it can be pulled where its URLs
			// are unreachable.
			layers[i], err = c.checkLayer(name, file, digest.Digest(diffIDs[i].String()))
			if err != nil {
				return Image{}, err
			}
			blobs[layers[i].Digest] = file
		case len(source.URLs) > 0:
			layers[i] = v1.Descriptor{
				MediaType: string(source.MediaType), Digest: digest.Digest(source.Digest.String()), Size: source.Size, URLs: source.URLs,
			}
		default:
			return Image{}, missingError(name)
		}
	}
	mediaType, body, err := encodeManifest(config, layers)
	return Image{Tags: saved.RepoTags, MediaType: mediaType, Manifest: body, Blobs: blobs}, err
}

// digestInName reads the digest that most tools name a config or a compressed layer after.
func digestInName(name, extension string) (digest.Digest, bool) {
	encoded := strings.TrimSuffix(strings.TrimPrefix(path.Base(name), "sha256:"), extension)
	d := digest.NewDigestFromEncoded(digest.SHA256, encoded)
	return d, d.Validate() == nil
}

func (c converter) checkLayer(name string, file tarindex.File, diffID digest.Digest) (v1.Descriptor, error) {
	found, known := c.layers[file]
	if !known {
		var err error
		found, err = hashLayer(c.files.Open(file))
		if err != nil {
			return v1.Descriptor{}, fmt.Errorf("layer %.200q: %w", name, err)
		}
		c.layers[file] = found
	}
	if found.diffID != diffID {
		return v1.Descriptor{}, fmt.Errorf("layer %.200q is damaged: it does not match its diff ID %s; copy or save the archive again",
			name, diffID)
	}
	if named, ok := digestInName(name, ".tar.gz"); ok && named != found.digest && named != diffID {
		return v1.Descriptor{}, damagedError(name)
	}
	mediaType := types.DockerUncompressedLayer
	switch found.compression {
	case compression.GZip:
		mediaType = types.DockerLayer
	case compression.ZStd:
		mediaType = types.OCILayerZStd
	}
	return v1.Descriptor{MediaType: string(mediaType), Digest: found.digest, Size: file.Size}, nil
}

func hashLayer(stored *io.SectionReader) (layer, error) {
	content, format, err := decompress.Open(stored)
	if err != nil {
		return layer{}, err
	}
	defer content.Close()
	diffID, err := digest.FromReader(content)
	if err != nil || format == compression.None {
		return layer{digest: diffID, diffID: diffID, compression: format}, err
	}
	d, err := digest.FromReader(io.NewSectionReader(stored, 0, stored.Size()))
	return layer{digest: d, diffID: diffID, compression: format}, err
}
