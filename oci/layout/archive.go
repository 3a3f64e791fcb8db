package layout

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/oci/layout/internal/decompress"
	"github.com/kuik-mesh/kuik-mesh/oci/layout/internal/dockersave"
	"github.com/kuik-mesh/kuik-mesh/oci/layout/internal/tarindex"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

// Archive is an image archive, written by any tool, whose content has been verified.
type Archive struct {
	Images []Image
	// Unnamed are the images that are left out, because the archive does not say which repository they belong to.
	Unnamed []digest.Digest
	// Converted is set for a classic 'docker save' archive. Its manifests are generated here, so their digests differ
	// from the registry's.
	Converted bool

	// blobs are verified. They include the manifests.
	blobs     map[digest.Digest]*io.SectionReader
	manifests map[digest.Digest]*contents
}

// Decompress returns the content of an archive that is plain, gzip or zstd, and whether it was compressed.
// Reading it to the end verifies the compression's checksums.
func Decompress(from io.Reader) (content io.ReadCloser, compressed bool, err error) {
	content, format, err := decompress.Open(from)
	return content, format != compression.None, err
}

// Check reads a complete uncompressed archive: an OCI layout, or what 'docker save' writes. It fails unless every blob
// matches its digest, and every image has all its layers for at least one platform. rename, if given, is the name of the
// archive's only image.
func Check(file io.ReaderAt, size int64, rename string) (*Archive, error) {
	content, compressed, err := Decompress(io.NewSectionReader(file, 0, size))
	if err == nil {
		content.Close()
	}
	if compressed {
		return nil, errors.New("it is compressed; unpack it with gunzip or unzstd first")
	}
	if err != nil {
		return nil, err
	}
	files, err := tarindex.Read(file, size)
	if err != nil {
		return nil, err
	}
	a := &Archive{blobs: map[digest.Digest]*io.SectionReader{}, manifests: map[digest.Digest]*contents{}}
	entries, err := a.load(files, rename != "")
	if err != nil {
		return nil, err
	}
	a.Images, a.Unnamed, err = nameImages(entries, rename)
	if err != nil {
		return nil, err
	}
	for i, image := range a.Images {
		root, err := a.walk(manifest.Descriptor{Digest: image.Name.Digest, Size: image.Size, MediaType: image.MediaType}, 0)
		switch {
		case err != nil:
			return nil, fmt.Errorf("%s: %w", image.Name, err)
		case !files.Terminated && (root.unusable != nil || len(root.missing) > 0):
			return nil, fmt.Errorf("it is cut short, and lacks part of %s; copy the archive again", image.Name)
		case root.unusable != nil:
			return nil, fmt.Errorf("%s: %w; pull the complete image, and save it again", image.Name, root.unusable)
		}
		// No digest protects index.json, so prefer the media type that the manifest itself states.
		a.Images[i].MediaType = cmp.Or(root.mediaType, image.MediaType)
	}
	return a, nil
}

// load verifies the archive's blobs and returns its entries. If it has both formats, as from Docker 25 on, the OCI
// layout is preferred, because it may have the registry's original manifests.
func (a *Archive) load(files *tarindex.Index, renamed bool) ([]v1.Descriptor, error) {
	index, isLayout := files.Find(v1.ImageIndexFile)
	_, isClassic := files.Find(dockersave.ListFile)
	_, hasLayoutFile := files.Find(v1.ImageLayoutFile)
	switch {
	case !isLayout && hasLayoutFile:
		return nil, errors.New("it is an OCI layout with no index.json; copy or save the archive again")
	case !isLayout && !isClassic:
		return nil, errors.New("it has no index.json and no manifest.json, so it is cut short or is no archive of images; " +
			"make one with 'docker save', 'ctr images export' or 'kuik-peer export'")
	case !isLayout:
		return a.loadClassic(files)
	}
	if err := checkLayoutVersion(files); err != nil {
		return nil, err
	}
	entries, err := readIndex(files.Open(index))
	if err != nil {
		return nil, err
	}
	named := slices.ContainsFunc(entries, func(entry v1.Descriptor) bool { return nameOf(entry) != "" })
	if isClassic && (len(entries) == 0 || !named && !renamed) {
		return a.loadClassic(files)
	}
	return entries, a.loadBlobs(files)
}

func checkLayoutVersion(files *tarindex.Index) error {
	file, found := files.Find(v1.ImageLayoutFile)
	if !found {
		return nil
	}
	var layout v1.ImageLayout
	err := json.NewDecoder(io.LimitReader(files.Open(file), manifest.MaxSize)).Decode(&layout)
	if err != nil || layout.Version != v1.ImageLayoutVersion {
		return fmt.Errorf("its %s file is damaged, or not of version %s; copy or save the archive again", v1.ImageLayoutFile,
			v1.ImageLayoutVersion)
	}
	return nil
}

func (a *Archive) loadBlobs(files *tarindex.Index) error {
	for _, name := range files.Names() {
		d, isBlob := digestOf(name)
		file, found := files.Find(name)
		if !isBlob || !found {
			continue
		}
		actual, err := d.Algorithm().FromReader(files.Open(file))
		if err != nil {
			return err
		}
		if actual != d {
			return fmt.Errorf("%s is damaged or cut short; copy the archive again", d)
		}
		a.blobs[d] = files.Open(file)
	}
	return nil
}

func (a *Archive) loadClassic(files *tarindex.Index) ([]v1.Descriptor, error) {
	images, err := dockersave.Convert(files)
	if err != nil {
		return nil, err
	}
	a.Converted = true
	var entries []v1.Descriptor
	for _, image := range images {
		entry := v1.Descriptor{MediaType: image.MediaType, Digest: digest.FromBytes(image.Manifest), Size: int64(len(image.Manifest))}
		a.blobs[entry.Digest] = io.NewSectionReader(bytes.NewReader(image.Manifest), 0, entry.Size)
		for d, file := range image.Blobs {
			a.blobs[d] = files.Open(file)
		}
		if len(image.Tags) == 0 {
			entries = append(entries, entry)
		}
		for _, tag := range image.Tags {
			entry.Annotations = map[string]string{containerdName: tag}
			entries = append(entries, entry)
		}
	}
	return entries, nil
}

func (a *Archive) open(d digest.Digest) *io.SectionReader {
	return io.NewSectionReader(a.blobs[d], 0, a.blobs[d].Size())
}

// Platforms returns, sorted, the platforms of an image that are complete in the archive, and the others that the image's
// index lists. Both are empty for an image without an index.
func (a *Archive) Platforms(image Image) (complete, missing []string) {
	root := a.manifests[image.Name.Digest]
	if root == nil {
		return nil, nil
	}
	return platformNames(root.complete), platformNames(root.missing)
}

// Rewrite writes the content of the images, in the order that Stream requires. It leaves out incomplete platforms.
func (a *Archive) Rewrite(to io.Writer) error {
	w, err := Write(to, a.Images)
	if err != nil {
		return err
	}
	visited := map[digest.Digest]bool{}
	for _, image := range a.Images {
		if err := a.rewriteManifest(w, image.Name.Digest, visited); err != nil {
			return err
		}
	}
	return w.Close()
}

func (a *Archive) rewriteManifest(w *Writer, d digest.Digest, visited map[digest.Digest]bool) error {
	found := a.manifests[d]
	if found == nil || visited[d] {
		return nil
	}
	visited[d] = true
	for _, blob := range slices.Concat([]digest.Digest{d}, found.blobs) {
		open := func() (io.ReadCloser, error) { return io.NopCloser(a.open(blob)), nil }
		if err := w.Add(blob, a.blobs[blob].Size(), open); err != nil {
			return err
		}
	}
	for _, child := range found.children {
		if err := a.rewriteManifest(w, child, visited); err != nil {
			return err
		}
	}
	return nil
}
