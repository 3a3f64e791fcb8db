// Package manifest reads what a manifest or an index refers to, and chooses the entries that a platform needs. It never
// writes a manifest, because changing a byte would change its digest.
package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	// MaxSize is the largest manifest, in bytes. containerd has the same limit.
	MaxSize = 4 << 20
	// MaxDepth is how deep indexes may nest. Code that walks them must enforce it.
	MaxDepth = 8
	// maxEntries is the most entries in an index, or blobs in a manifest.
	maxEntries = 4096

	// maxContentSize keeps the sum of an image's sizes far from overflowing.
	maxContentSize = 1 << 44
	// maxMediaType is RFC 6838's limit for a type and subtype.
	maxMediaType = 255

	dockerList     = "application/vnd.docker.distribution.manifest.list.v2+json"
	dockerManifest = "application/vnd.docker.distribution.manifest.v2+json"
	dockerSchema1  = "application/vnd.docker.distribution.manifest.v1+"
)

// Descriptor points at a manifest or a blob.
type Descriptor struct {
	Digest    digest.Digest
	Size      int64
	MediaType string
	// Platform is in the form of ParsePlatform: "unknown/unknown" for an
	// attestation, and empty when the entry names none.
	Platform string
	// Foreign content may exist only at its own URLs, and not in the registry.
	Foreign bool
}

// Manifest lists the content that is needed to pull a manifest. Its subject is not needed, and so is not listed.
type Manifest struct {
	Children []Descriptor // an index's entries
	Blobs    []Descriptor // the config, then the layers
}

type document struct {
	SchemaVersion int     `json:"schemaVersion"`
	Manifests     entries `json:"manifests"`
	Config        *entry  `json:"config"`
	Layers        entries `json:"layers"`
	Blobs         entries `json:"blobs"` // in the artifact manifests of OCI 1.1's drafts
}

type entry struct {
	MediaType string        `json:"mediaType"`
	Digest    string        `json:"digest"`
	Size      int64         `json:"size"`
	URLs      [1]string     `json:"urls"` // only their presence matters
	Platform  *wirePlatform `json:"platform"`
}

type wirePlatform struct {
	OS           string `json:"os"`
	Architecture string `json:"architecture"`
	Variant      string `json:"variant"`
}

// entries stops decoding at maxEntries, because 4 MiB of "{}," would otherwise take a hundred megabytes.
type entries []entry

func (e *entries) UnmarshalJSON(raw []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(raw))
	opening, err := decoder.Token()
	*e = nil
	if err != nil || opening == nil {
		return err
	}
	if opening != json.Delim('[') {
		return errors.New("descriptors must be in a list")
	}
	for decoder.More() {
		if len(*e) == maxEntries {
			return fmt.Errorf("it lists more than %d entries, which is the limit", maxEntries)
		}
		var next entry
		if err := decoder.Decode(&next); err != nil {
			return err
		}
		*e = append(*e, next)
	}
	return nil
}

// Parse reads a manifest or an index. A document of an unknown media type is interpreted by its fields. Errors are
// *oci.Error.
func Parse(mediaType string, body []byte) (Manifest, error) {
	parsed, err := parse(mediaType, body)
	if err != nil {
		return Manifest{}, oci.Errorf(http.StatusUnprocessableEntity, "MANIFEST_INVALID", "the manifest cannot be used: %v", err)
	}
	return parsed, nil
}

func parse(mediaType string, body []byte) (Manifest, error) {
	if len(body) > MaxSize {
		return Manifest{}, fmt.Errorf("it has %d bytes, and the limit is %d", len(body), MaxSize)
	}
	var doc *document
	if err := json.Unmarshal(body, &doc); err != nil {
		return Manifest{}, err
	}
	if doc == nil {
		return Manifest{}, errors.New("it is not a JSON object")
	}
	if doc.SchemaVersion == 1 || strings.HasPrefix(mediaType, dockerSchema1) {
		return Manifest{}, errors.New(
			"it is in Docker's schema 1, which runtimes no longer pull; push the image again with a current tool")
	}
	var blobs []entry
	if doc.Config != nil {
		blobs = append(blobs, *doc.Config)
	}
	blobs = append(append(blobs, doc.Layers...), doc.Blobs...)
	if len(blobs) > maxEntries {
		return Manifest{}, fmt.Errorf("it lists %d blobs, and the limit is %d", len(blobs), maxEntries)
	}
	if err := checkKind(mediaType, len(doc.Manifests) > 0, len(blobs) > 0); err != nil {
		return Manifest{}, err
	}
	if len(doc.Manifests) > 0 {
		children, err := describe(doc.Manifests)
		return Manifest{Children: children}, err
	}
	described, err := describe(blobs)
	return Manifest{Blobs: described}, err
}

// checkKind rejects an ambiguous document, which one client would treat as an index and another as an image.
func checkKind(mediaType string, hasChildren, hasBlobs bool) error {
	mediaType, _, _ = strings.Cut(mediaType, ";")
	switch {
	case hasChildren && hasBlobs:
		return errors.New("it lists both manifests and layers")
	case hasBlobs && (mediaType == v1.MediaTypeImageIndex || mediaType == dockerList):
		return fmt.Errorf("it lists layers, but its type is %s", mediaType)
	case hasChildren && (mediaType == v1.MediaTypeImageManifest || mediaType == dockerManifest):
		return fmt.Errorf("it lists manifests, but its type is %s", mediaType)
	}
	return nil
}

func describe(list []entry) ([]Descriptor, error) {
	var described []Descriptor
	for _, e := range list {
		d, err := ref.ParseDigest(e.Digest)
		if err != nil {
			return nil, err
		}
		if e.Size < 0 || e.Size > maxContentSize {
			return nil, fmt.Errorf("it gives %s a size of %d bytes; the limit is 16 TiB", d, e.Size)
		}
		if len(e.MediaType) > maxMediaType {
			return nil, fmt.Errorf("it gives %s a media type of more than %d characters", d, maxMediaType)
		}
		foreignType := strings.Contains(e.MediaType, ".nondistributable.") || strings.Contains(e.MediaType, ".rootfs.foreign.")
		described = append(described, Descriptor{
			Digest:    d,
			Size:      e.Size,
			MediaType: e.MediaType,
			Platform:  e.Platform.canonical(),
			Foreign:   e.URLs[0] != "" || foreignType,
		})
	}
	return described, nil
}
