package ref

import (
	"fmt"
	"strings"
)

// Rewrite returns the name under which a runtime pulls image from the peer at
// endpoint: "nginx" becomes localhost:7439/docker.io/library/nginx. A name that
// is already rewritten is returned unchanged.
func Rewrite(endpoint, image string) (string, error) {
	if _, rewritten := Original(endpoint, image); rewritten {
		return image, nil
	}
	parsed, err := Parse(image)
	if err != nil {
		return "", err
	}
	if parsed.Repository.Registry == endpoint {
		return "", fmt.Errorf("image %q is on %s itself, and names no upstream registry", image, endpoint)
	}
	name := endpoint + "/" + EncodeRegistry(parsed.Repository.Registry) + "/" + parsed.Repository.Path
	if len(name) > maxName {
		return "", fmt.Errorf("through %s, the name of %s would have %d characters; runtimes accept %d",
			endpoint, parsed.Repository, len(name), maxName)
	}
	return name + parsed.suffix(), nil
}

// Original is the inverse of Rewrite. It reports false for any other name.
func Original(endpoint, image string) (Image, bool) {
	rest, found := strings.CutPrefix(image, endpoint+"/")
	if !found {
		return Image{}, false
	}
	original, err := parseImage(rest, ParseRewritten)
	return original, err == nil
}

// ParseRewritten parses the repository path of a rewritten name, such as
// reg.example__5000/team/app.
func ParseRewritten(path string) (Repository, error) {
	first, rest, nested := strings.Cut(path, "/")
	registry, isHost := decodeRegistry(first)
	if !nested || !isHost || first != strings.ToLower(first) || strings.Contains(first, ":") {
		return Repository{}, fmt.Errorf(
			"name %.300q does not begin with a registry: write docker.io/library/nginx for nginx, and host__5000 for host:5000", path)
	}
	return NewRepository(registry, rest)
}
