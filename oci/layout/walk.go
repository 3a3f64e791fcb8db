package layout

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

// attestationPlatform is the platform of index entries that are metadata and cannot be run.
const attestationPlatform = "unknown/unknown"

// contents records which parts of a manifest or an index are in the archive.
type contents struct {
	// mediaType is the one that the manifest states, if it does.
	mediaType string
	// unusable says what is missing, if the manifest is complete for no platform.
	unusable error
	blobs    []digest.Digest
	// children are the index's usable entries.
	children []digest.Digest
	// complete and missing are the platforms of an index's entries, including those of nested indexes.
	complete, missing map[string]bool
}

func platformNames(platforms map[string]bool) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(platforms)), func(name string) bool {
		return name == "" || name == attestationPlatform
	})
}

// walk returns the contents of a manifest. Missing content is not an error here, because another platform may be
// complete.
func (a *Archive) walk(item manifest.Descriptor, depth int) (*contents, error) {
	if item.Size > manifest.MaxSize || depth > manifest.MaxDepth {
		return nil, fmt.Errorf("manifest %s is past the limit of %d bytes or %d nested indexes", item.Digest, manifest.MaxSize, manifest.MaxDepth)
	}
	if a.blobs[item.Digest] == nil {
		return &contents{unusable: missingError(item)}, nil
	}
	if err := a.checkSize(item); err != nil {
		return nil, err
	}
	if known := a.manifests[item.Digest]; known != nil {
		return known, nil
	}
	body, err := io.ReadAll(a.open(item.Digest))
	if err != nil {
		return nil, err
	}
	parsed, err := manifest.Parse(cmp.Or(item.MediaType, v1.MediaTypeImageManifest), body)
	if err != nil {
		return nil, err
	}
	var found *contents
	if len(parsed.Children) > 0 {
		found, err = a.walkIndex(item.Digest, parsed.Children, depth)
	} else {
		found, err = a.findBlobs(parsed.Blobs)
	}
	if err != nil {
		return nil, err
	}
	var header struct {
		MediaType string `json:"mediaType"`
	}
	_ = json.Unmarshal(body, &header) // it has been parsed, and need not state a type
	found.mediaType = header.MediaType
	a.manifests[item.Digest] = found
	return found, nil
}

func (a *Archive) walkIndex(index digest.Digest, entries []manifest.Descriptor, depth int) (*contents, error) {
	found := &contents{complete: map[string]bool{}, missing: map[string]bool{}}
	var firstMissing error
	runnable := false
	for _, entry := range entries {
		child, err := a.walkEntry(entry, depth+1)
		if err != nil {
			return nil, err
		}
		maps.Copy(found.complete, child.complete)
		maps.Copy(found.missing, child.missing)
		if child.unusable != nil {
			found.missing[entry.Platform] = true
			firstMissing = cmp.Or(firstMissing, child.unusable)
			continue
		}
		found.complete[entry.Platform] = true
		if isManifest(entry) {
			found.children = append(found.children, entry.Digest)
		} else {
			found.blobs = append(found.blobs, child.blobs...)
		}
		runnable = runnable || entry.Platform != attestationPlatform
	}
	if firstMissing != nil && !runnable {
		found.unusable = fmt.Errorf("none of the manifests that %s lists is complete: %w", index, firstMissing)
		found.complete = nil
	}
	return found, nil
}

// isManifest reports whether an index's entry is a manifest. An index may also list blobs, as BuildKit's cache does.
func isManifest(entry manifest.Descriptor) bool {
	return entry.MediaType == "" || strings.Contains(entry.MediaType, ".manifest.") || strings.Contains(entry.MediaType, ".index.")
}

func (a *Archive) walkEntry(entry manifest.Descriptor, depth int) (*contents, error) {
	if isManifest(entry) {
		return a.walk(entry, depth)
	}
	return a.findBlobs([]manifest.Descriptor{entry})
}

func (a *Archive) findBlobs(blobs []manifest.Descriptor) (*contents, error) {
	found := &contents{}
	for _, blob := range blobs {
		if a.blobs[blob.Digest] == nil {
			if !blob.Foreign && found.unusable == nil {
				found.unusable = missingError(blob)
			}
			continue
		}
		err := a.checkSize(blob)
		if err == nil {
			found.blobs = append(found.blobs, blob.Digest)
		} else if !blob.Foreign {
			return nil, err
		}
	}
	return found, nil
}

func missingError(item manifest.Descriptor) error {
	return fmt.Errorf("the archive lacks %s, of %d bytes", item.Digest, item.Size)
}

func (a *Archive) checkSize(item manifest.Descriptor) error {
	if size := a.blobs[item.Digest].Size(); size != item.Size {
		return fmt.Errorf("%s has %d bytes, and is listed with %d; copy or save the archive again", item.Digest, size, item.Size)
	}
	return nil
}
