package layout

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const containerdName = "io.containerd.image.name"

func readIndex(from io.Reader) ([]v1.Descriptor, error) {
	var index v1.Index
	if err := json.NewDecoder(io.LimitReader(from, manifest.MaxSize)).Decode(&index); err != nil {
		return nil, fmt.Errorf("its index.json is unreadable (%w); copy the archive again", err)
	}
	for _, entry := range index.Manifests {
		if _, err := ref.ParseDigest(entry.Digest.String()); err != nil {
			return nil, fmt.Errorf("its index.json is damaged (%w); copy the archive again", err)
		}
	}
	return index.Manifests, nil
}

// nameOf returns an entry's name, or "" if it has none that includes a repository.
func nameOf(entry v1.Descriptor) string {
	name := entry.Annotations[containerdName]
	// Many tools write only a tag in this annotation, which must not be parsed as a name on Docker Hub.
	if refName := entry.Annotations[v1.AnnotationRefName]; name == "" && strings.ContainsAny(refName, "/:@") {
		name = refName
	}
	// On a Kubernetes node, containerd also lists each image under its ID.
	if digest.Digest(name).Validate() == nil {
		return ""
	}
	return name
}

// nameImages returns the images that have a name, and the digests of the others. rename, if given, is the name of the only one.
func nameImages(entries []v1.Descriptor, rename string) (images []Image, unnamed []digest.Digest, err error) {
	if len(entries) == 0 {
		return nil, nil, errors.New("it lists no image; save it again")
	}
	if rename != "" && slices.ContainsFunc(entries, func(entry v1.Descriptor) bool { return entry.Digest != entries[0].Digest }) {
		return nil, nil, errors.New("it has several images, and --name is for an archive of one; leave it out, or save that image alone")
	}
	listed := map[digest.Digest]bool{}
	for _, entry := range entries {
		text := cmp.Or(rename, nameOf(entry))
		if text == "" {
			continue
		}
		name, err := ref.Parse(text)
		if err != nil {
			return nil, nil, fmt.Errorf("the image %s has the name %.80q (%w); give it a valid one with --name", entry.Digest, text, err)
		}
		if name.Digest == "" {
			name.Tag = name.Reference()
		}
		name.Digest = entry.Digest
		listed[entry.Digest] = true
		images = append(images, Image{Name: name, MediaType: cmp.Or(entry.MediaType, v1.MediaTypeImageManifest), Size: entry.Size})
	}
	if len(images) == 0 {
		return nil, nil, fmt.Errorf("the image %s has no name with a repository; give it one with --name, or save it by its name",
			entries[0].Digest)
	}
	for _, entry := range entries {
		if !listed[entry.Digest] {
			listed[entry.Digest] = true
			unnamed = append(unnamed, entry.Digest)
		}
	}
	return deduplicate(images), unnamed, nil
}

// deduplicate lists each name once. If several images have the same tag, the last one keeps it, as in containerd.
func deduplicate(images []Image) []Image {
	tagged := map[ref.Image]digest.Digest{}
	for _, image := range images {
		tagged[ref.Image{Repository: image.Name.Repository, Tag: image.Name.Tag}] = image.Name.Digest
	}
	var distinct []Image
	seen := map[Image]bool{}
	for _, image := range images {
		if tagged[ref.Image{Repository: image.Name.Repository, Tag: image.Name.Tag}] != image.Name.Digest {
			image.Name.Tag = ""
		}
		if !seen[image] {
			seen[image] = true
			distinct = append(distinct, image)
		}
	}
	return distinct
}
