// Package layout reads and writes OCI image layout archives, and reads those of 'docker save'.
//
// Nothing is ever unpacked, so no name in an archive is used as a path on disk. Write orders an archive so that Stream
// can read it in one pass: the index, then each manifest before what it lists.
package layout

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"io"
	"path"
	"strings"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Image is a named entry of an archive's index.
type Image struct {
	// Name has the digest, and a tag if the image has one.
	Name      ref.Image
	MediaType string
	Size      int64
}

// Writer writes an archive.
type Writer struct {
	tar     *tar.Writer
	written map[digest.Digest]bool
}

// Write begins an archive of the images. The caller then adds their content with Add.
func Write(to io.Writer, images []Image) (*Writer, error) {
	index := v1.Index{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: v1.MediaTypeImageIndex, Manifests: []v1.Descriptor{}}
	for _, image := range images {
		name := image.Name
		if name.Tag != "" {
			name.Digest = ""
		}
		index.Manifests = append(index.Manifests, v1.Descriptor{
			MediaType: image.MediaType, Digest: image.Name.Digest, Size: image.Size,
			Annotations: map[string]string{containerdName: name.String(), v1.AnnotationRefName: name.String()},
		})
	}
	text, _ := json.Marshal(index) // strings and numbers always encode
	w := &Writer{tar.NewWriter(to), map[digest.Digest]bool{}}
	const version = `{"imageLayoutVersion":"1.0.0"}`
	if err := w.file(v1.ImageLayoutFile, int64(len(version)), strings.NewReader(version)); err != nil {
		return nil, err
	}
	return w, w.file(v1.ImageIndexFile, int64(len(text)), bytes.NewReader(text))
}

// Add writes a manifest or a blob. If it has already been written, Add does nothing and does not call open.
func (w *Writer) Add(d digest.Digest, size int64, open func() (io.ReadCloser, error)) error {
	if w.written[d] {
		return nil
	}
	content, err := open()
	if err != nil {
		return err
	}
	defer content.Close()
	w.written[d] = true
	return w.file(path.Join(v1.ImageBlobsDir, d.Algorithm().String(), d.Encoded()), size, content)
}

func (w *Writer) file(name string, size int64, content io.Reader) error {
	if err := w.tar.WriteHeader(&tar.Header{Name: name, Size: size, Mode: 0o644}); err != nil {
		return err
	}
	_, err := io.Copy(w.tar, content)
	return err
}

// Close ends the archive.
func (w *Writer) Close() error { return w.tar.Close() }

// digestOf returns the digest of a blob from its path in an archive.
func digestOf(name string) (digest.Digest, bool) {
	rest, inBlobs := strings.CutPrefix(path.Clean(name), v1.ImageBlobsDir+"/")
	d, err := ref.ParseDigest(strings.Replace(rest, "/", ":", 1))
	return d, inBlobs && err == nil
}

// Stream reads an archive that Write made. It calls begin with the images, then add with each manifest and blob. The
// caller must verify their content.
func Stream(from io.Reader, begin func([]Image) error, add func(d digest.Digest, size int64, content io.Reader) error) error {
	files := tar.NewReader(from)
	for begun := false; ; {
		header, err := files.Next()
		if err == io.EOF { //nolint:errorlint // archive/tar returns it bare
			_, err = io.Copy(io.Discard, from) // this fails if the stream was truncated
			return err
		}
		if err != nil {
			return err
		}
		if d, isBlob := digestOf(header.Name); isBlob && begun {
			err = add(d, header.Size, files)
		} else if header.Name == v1.ImageIndexFile && !begun {
			begun = true
			err = beginStream(files, begin)
		}
		if err != nil {
			return err
		}
	}
}

func beginStream(index io.Reader, begin func([]Image) error) error {
	entries, err := readIndex(index)
	if err != nil {
		return err
	}
	images, _, err := nameImages(entries, "")
	if err != nil {
		return err
	}
	return begin(images)
}
