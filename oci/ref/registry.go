package ref

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
)

const (
	dockerHub       = "docker.io"
	legacyDockerHub = "index.docker.io"

	hostLabel = `[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?`

	// No host name has an underscore, so these markers cannot be mistaken for part of one.
	portMarker    = "__"
	ipv6Marker    = "ipv6_"
	dotlessMarker = "host_"
)

var registryPattern = regexp.MustCompile(`^(` + hostLabel + `(?:\.` + hostLabel + `)*|\[[0-9a-fA-F:]+\])(?::([0-9]+))?$`)

// isRegistryHost reports whether runtimes treat the first component of an image
// name as a registry, and not as a user of Docker Hub.
func isRegistryHost(first string) bool {
	return first == "localhost" || strings.ContainsAny(first, ".:") || first != strings.ToLower(first)
}

// ParseRegistry returns the canonical form of HOST[:PORT]: lower case, docker.io
// for Docker Hub, and the shortest spelling of an IPv6 address. A host with
// neither dot nor port is put in upper case, because in lower case runtimes
// would treat it as a user of Docker Hub.
func ParseRegistry(s string) (string, error) {
	if len(s) > maxName {
		return "", fmt.Errorf("registry %.40q… has %d characters; the limit is %d", s, len(s), maxName)
	}
	match := registryPattern.FindStringSubmatch(s)
	if match == nil {
		return "", fmt.Errorf("registry %q is not valid: want HOST or HOST:PORT, without scheme or path", s)
	}
	registry := strings.ToLower(match[1])
	if inner, bracketed := strings.CutPrefix(registry, "["); bracketed {
		addr, err := netip.ParseAddr(strings.TrimSuffix(inner, "]"))
		if err != nil {
			return "", fmt.Errorf("registry %q has no valid IPv6 address between its brackets", s)
		}
		registry = addr.Unmap().String()
		if !addr.Is4In6() {
			registry = "[" + registry + "]"
		}
	}
	if match[2] != "" {
		port, err := strconv.ParseUint(match[2], 10, 16)
		if err != nil || port == 0 {
			return "", fmt.Errorf("registry %q has a port outside 1 to 65535", s)
		}
		registry += ":" + strconv.FormatUint(port, 10)
	}
	switch {
	case registry == legacyDockerHub:
		return dockerHub, nil
	case isRegistryHost(registry):
		return registry, nil
	case isRegistryHost(strings.ToUpper(registry)):
		return strings.ToUpper(registry), nil
	default:
		return "", fmt.Errorf("registry %q is not a host name; add its domain or port", s)
	}
}

// EncodeRegistry encodes a canonical registry as one component of a repository path:
//
//	reg.example:5000   reg.example__5000
//	[fd00::1]:5000     ipv6_fd00-0-0-0-0-0-0-1__5000
//	REGISTRY           host_registry
func EncodeRegistry(registry string) string {
	if inner, bracketed := strings.CutPrefix(registry, "["); bracketed {
		address, port, _ := strings.Cut(inner, "]")
		if addr, err := netip.ParseAddr(address); err == nil {
			registry = ipv6Marker + dashedGroups(addr) + port
		}
	} else if lower := strings.ToLower(registry); !isRegistryHost(lower) {
		return dotlessMarker + lower
	}
	return strings.ToLower(strings.Replace(registry, ":", portMarker, 1))
}

// dashedGroups writes all eight groups, because a path component may not begin or
// end with the separator that "::" would become.
func dashedGroups(addr netip.Addr) string {
	raw := addr.As16()
	groups := make([]string, 8)
	for i := range groups {
		groups[i] = strconv.FormatUint(uint64(binary.BigEndian.Uint16(raw[2*i:])), 16)
	}
	return strings.Join(groups, "-")
}

func decodeRegistry(encoded string) (registry string, ok bool) {
	if host, dotless := strings.CutPrefix(encoded, dotlessMarker); dotless && !strings.HasPrefix(host, "_") {
		return host, true
	}
	registry, port, hasPort := strings.Cut(encoded, portMarker)
	if groups, isIPv6 := strings.CutPrefix(registry, ipv6Marker); isIPv6 {
		registry = "[" + strings.ReplaceAll(groups, "-", ":") + "]"
	}
	if hasPort {
		registry += ":" + port
	}
	return registry, isRegistryHost(registry)
}
