// Package ref parses image names into one canonical form, and maps them to and
// from the names that runtimes use to pull through a peer.
//
// Two spellings of one image parse to equal values, so the types here are safe
// to use as cache keys.
package ref

import (
	"cmp"
	_ "crypto/sha256" // go-digest accepts only the hashes that are linked in
	_ "crypto/sha512"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
)

// maxName is the longest name, without tag and digest, that every runtime accepts.
const maxName = 255

var (
	tagPattern  = regexp.MustCompile(`^` + reference.TagRegexp.String() + `$`)
	pathPattern = regexp.MustCompile(`^` + pathComponent + `(?:/` + pathComponent + `)*$`)
)

const pathComponent = `[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*`

// Repository is a canonical repository name, such as docker.io/library/nginx.
type Repository struct{ Registry, Path string }

func (r Repository) String() string { return r.Registry + "/" + r.Path }

// NewRepository checks a registry and a path within it, and makes them canonical.
func NewRepository(registry, path string) (Repository, error) {
	registry, err := ParseRegistry(registry)
	if err != nil {
		return Repository{}, err
	}
	if registry == dockerHub && path != "" && !strings.Contains(path, "/") {
		path = "library/" + path
	}
	switch {
	case len(path) > maxName:
		return Repository{}, fmt.Errorf("repository %.40q… has %d characters; the limit is %d", path, len(path), maxName)
	case pathPattern.MatchString(path):
		return Repository{Registry: registry, Path: path}, nil
	case pathPattern.MatchString(strings.ToLower(path)):
		return Repository{}, fmt.Errorf("repository %q must be in lower case", path)
	default:
		return Repository{}, fmt.Errorf(
			"repository %q is not valid: use lower-case letters and digits, joined by '.', '_', '-' or '/'", path)
	}
}

// ParseRepository parses a name without tag or digest. As in a pod, a name
// without a registry is on Docker Hub.
func ParseRepository(name string) (Repository, error) {
	first, rest, nested := strings.Cut(name, "/")
	if nested && isRegistryHost(first) {
		return NewRepository(first, rest)
	}
	return NewRepository(dockerHub, name)
}

// Image names a manifest by tag, by digest or by both. Tag is empty when the
// name gave none.
type Image struct {
	Repository Repository
	Tag        string
	Digest     digest.Digest
}

// Parse parses an image name as a pod would give it.
func Parse(image string) (Image, error) {
	if digest.NewDigestFromEncoded(digest.SHA256, image).Validate() == nil {
		return Image{}, fmt.Errorf("%q is an image ID; give the image's name", image)
	}
	return parseImage(image, ParseRepository)
}

func parseImage(s string, parseName func(string) (Repository, error)) (Image, error) {
	if s == "" {
		return Image{}, errors.New("the image name is empty")
	}
	var image Image
	var err error
	name, encodedDigest, hasDigest := strings.Cut(s, "@")
	if hasDigest {
		image.Digest, err = ParseDigest(encodedDigest)
		if err != nil {
			return Image{}, err
		}
	}
	if colon := strings.LastIndexByte(name, ':'); colon > strings.LastIndexByte(name, '/') {
		image.Tag = name[colon+1:]
		name = name[:colon]
		if err := CheckTag(image.Tag); err != nil {
			return Image{}, err
		}
	}
	image.Repository, err = parseName(name)
	if err != nil {
		return Image{}, err
	}
	return image, nil
}

func (i Image) String() string { return i.Repository.String() + i.suffix() }

func (i Image) suffix() string {
	var suffix string
	if i.Tag != "" {
		suffix = ":" + i.Tag
	}
	if i.Digest != "" {
		suffix += "@" + i.Digest.String()
	}
	return suffix
}

// Reference returns what a runtime requests from the registry: the digest if
// there is one, otherwise the tag, otherwise "latest".
func (i Image) Reference() string { return cmp.Or(i.Digest.String(), i.Tag, "latest") }

// CheckTag returns an error if tag is not a valid image tag.
func CheckTag(tag string) error {
	if !tagPattern.MatchString(tag) {
		return fmt.Errorf("tag %.140q is not valid: use up to 128 letters, digits, '_', '.' and '-', not starting with '.' or '-'", tag)
	}
	return nil
}

// ParseDigest accepts the two algorithms of the OCI image specification.
func ParseDigest(s string) (digest.Digest, error) {
	d := digest.Digest(s)
	if d.Validate() != nil || (d.Algorithm() != digest.SHA256 && d.Algorithm() != digest.SHA512) {
		return "", fmt.Errorf("digest %.140q is not valid: want sha256: and 64, or sha512: and 128, lower-case hex digits", s)
	}
	return d, nil
}
