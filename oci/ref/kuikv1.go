package ref

import (
	"regexp"
	"strings"
)

// dashedPort matches a host and port as kuik v1 writes them. The host has a dot, because kuik v1 supported no other hosts.
var dashedPort = regexp.MustCompile(`^([a-z0-9-]+\.[a-z0-9.-]+)-([0-9]+)$`)

// ParseRewrittenOrKuikV1 is ParseRewritten for a node whose pods may still have names from
// kube-image-keeper v1, which wrote host-5000 for host:5000 and named no registry for Docker Hub.
// As a result, a host whose name really ends in a dash and digits must be given with a port.
func ParseRewrittenOrKuikV1(path string) (Repository, error) {
	first, rest, nested := strings.Cut(path, "/")
	if match := dashedPort.FindStringSubmatch(first); nested && match != nil {
		return NewRepository(match[1]+":"+match[2], rest)
	}
	repository, err := ParseRewritten(path)
	if err != nil && (!nested || !isRegistryHost(first)) {
		return NewRepository(dockerHub, path)
	}
	return repository, err
}

// MistakenForKuikV1 reports whether ParseRewrittenOrKuikV1 would misread the end of a registry's name as a port.
func MistakenForKuikV1(registry string) bool { return dashedPort.MatchString(EncodeRegistry(registry)) }

// IsKuikV1Name reports whether name is original as rewritten by kuik v1, with any port for its proxy.
func IsKuikV1Name(name, original string) bool {
	proxy, rest, _ := strings.Cut(name, "/")
	if host, _, nested := strings.Cut(original, "/"); nested && strings.Contains(host, ":") {
		original = strings.ReplaceAll(original, host, strings.Replace(host, ":", "-", 1))
	}
	return original != "" && rest == original && strings.HasPrefix(proxy, "localhost:")
}
