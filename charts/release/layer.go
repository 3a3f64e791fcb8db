package main

import (
	"archive/tar"
	"bytes"
	"encoding/pem"
	"io"
	"io/fs"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/crypto/x509roots/fallback/bundle"
)

const (
	programDir = "usr/local/bin"
	dataDir    = "var/lib/kuik-mesh"
	rootsFile  = "etc/ssl/certs/ca-certificates.crt"
	user       = 65532
)

// assemble makes an image of the files in programs. The same files give the same digest.
func assemble(programs fs.FS, arch, version string) (v1.Image, error) {
	files, err := filesystem(programs)
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files)), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithCompressedCaching, tarball.WithMediaType(types.OCILayer))
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err := mutate.ConfigFile(base, &v1.ConfigFile{
		OS: "linux", Architecture: arch, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Cmd: []string{"kuik-peer", "serve"}, User: "65532:65532",
			Env: []string{"PATH=/" + programDir, "KUIK_DATA_DIR=/" + dataDir},
			Labels: map[string]string{
				"org.opencontainers.image.title":   "kuik-mesh",
				"org.opencontainers.image.version": version,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

func filesystem(programs fs.FS) ([]byte, error) {
	var entries []entry
	for _, dir := range []string{"etc", "etc/ssl", "etc/ssl/certs", "usr", "usr/local", programDir, "var", "var/lib"} {
		entries = append(entries, entry{header: tar.Header{Typeflag: tar.TypeDir, Name: dir + "/", Mode: 0o755}})
	}
	entries = append(entries,
		entry{header: tar.Header{Typeflag: tar.TypeDir, Name: "tmp/", Mode: 0o1777}},
		entry{header: tar.Header{Typeflag: tar.TypeDir, Name: dataDir + "/", Mode: 0o755, Uid: user, Gid: user}},
		entry{tar.Header{Name: rootsFile, Mode: 0o644}, roots()},
	)
	listed, err := entriesOf(programs, programDir, 0o755, ".")
	if err != nil {
		return nil, err
	}
	return tarOf(append(entries, listed...))
}

// roots returns Mozilla's root certificates. They come from a Go module, not from the build machine,
// so that its private CAs stay out of the image.
func roots() []byte {
	var text []byte
	for root := range bundle.Roots() {
		// A PEM file cannot say that a root is trusted only in part.
		if root.Constraint == nil {
			text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Certificate})...)
		}
	}
	return text
}
