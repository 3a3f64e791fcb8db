package login

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// dockerHubKey is the key under which `docker login` stores a credential for Docker Hub.
const dockerHubKey = "index.docker.io"

// cleanKey reduces a key such as https://host/v1/ to HOST[:PORT][/PATH].
func cleanKey(key string) string {
	key = strings.TrimPrefix(strings.TrimPrefix(strings.TrimSpace(key), "https://"), "http://")
	host, rest := splitPath(key)
	if strings.HasPrefix(rest, "/v1/") || strings.HasPrefix(rest, "/v2/") {
		rest = rest[len("/v1"):]
	}
	if rest == "/" {
		rest = ""
	}
	// A user name and password inside the URL must not end up in an identity's name.
	return strings.ToLower(host[strings.LastIndexByte(host, '@')+1:]) + rest
}

func splitPath(key string) (host, rest string) {
	if slash := strings.IndexByte(key, '/'); slash >= 0 {
		return key[:slash], key[slash:]
	}
	return key, ""
}

func splitPort(host string) (name, port string) {
	if colon := strings.LastIndexByte(host, ':'); colon > strings.LastIndexByte(host, ']') {
		return host[:colon], host[colon+1:]
	}
	return host, ""
}

// matchPattern applies the kubelet's rule: the ports are equal, the hosts have the same
// number of labels, each label matches its glob, and the pattern's path is a prefix of the repository's.
func matchPattern(pattern string, repo ref.Repository) bool {
	host, prefix := splitPath(pattern)
	if !strings.HasPrefix("/"+repo.Path, prefix) {
		return false
	}
	if strings.HasPrefix(host, "[") { // an IPv6 address, not a glob
		registry, err := ref.ParseRegistry(host)
		return err == nil && registry == repo.Registry
	}
	globs, wantPort := splitPort(strings.ToLower(host))
	name, port := splitPort(strings.ToLower(repo.Registry))
	return port == wantPort && slices.EqualFunc(strings.Split(globs, "."), strings.Split(name, "."), func(glob, label string) bool {
		matched, _ := path.Match(glob, label) // a malformed glob matches nothing
		return matched
	})
}

type entry struct {
	key        string // as returned by cleanKey
	credential oci.Credential
}

// keyring is a list of credentials in reverse order of key, which puts longer paths before their prefixes.
type keyring []entry

func newKeyring(credentials map[string]oci.Credential) keyring {
	var ring keyring
	for _, key := range slices.Sorted(maps.Keys(credentials)) {
		if !credentials[key].Anonymous() {
			ring = append(ring, entry{cleanKey(key), credentials[key]})
		}
	}
	slices.SortStableFunc(ring, func(a, b entry) int { return strings.Compare(b.key, a.key) })
	return ring
}

// match returns the entries whose key matches repo. The key that `docker login` uses for Docker Hub applies only if no other does.
func (k keyring) match(repo ref.Repository) []entry {
	var matched, fallback []entry
	for _, e := range k {
		if matchPattern(e.key, repo) {
			matched = append(matched, e)
		} else if e.key == dockerHubKey && repo.Registry == "docker.io" {
			fallback = append(fallback, e)
		}
	}
	if len(matched) == 0 {
		return fallback
	}
	return matched
}
