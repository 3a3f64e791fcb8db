package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

func (r release) image(p platform) (v1.Image, error) {
	programs, err := r.compile(p, "./cmd/kuik-peer", "./cmd/kuik-controller", "./cmd/kuik-pause")
	if err != nil {
		return nil, err
	}
	return assemble(programs, p.arch, r.version)
}

// index builds an image index with one image for each Linux platform.
func (r release) index() (v1.ImageIndex, error) {
	var images []mutate.IndexAddendum
	for _, p := range r.platforms {
		if p.os != "linux" {
			continue
		}
		image, err := r.image(p)
		if err != nil {
			return nil, err
		}
		target := &v1.Platform{OS: p.os, Architecture: p.arch}
		images = append(images, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: target}})
	}
	if images == nil {
		return nil, errors.New("the image needs a Linux platform; add linux/amd64")
	}
	return mutate.AppendManifests(empty.Index, images...), nil
}

func (r release) writeImage(path string) error {
	image, err := r.image(r.platforms[0])
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return tarball.WriteToFile(path, name.MustParseReference("kuik-mesh:latest"), image)
}

func (r release) push(ctx context.Context, target string) error {
	tag, err := name.NewTag(target)
	if err != nil {
		return fmt.Errorf("%w; give registry/repository:tag", err)
	}
	index, err := r.index()
	if err != nil {
		return err
	}
	if err := remote.WriteIndex(tag, index, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return fmt.Errorf("pushing %s: %w; credentials are read from Docker's config file", tag, err)
	}
	digest, err := index.Digest()
	if err == nil {
		fmt.Printf("%s@%s\n", tag, digest)
	}
	return err
}
