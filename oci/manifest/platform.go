package manifest

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/containerd/platforms"
)

// attestation is the platform that BuildKit gives to index entries that are metadata and cannot be run.
const attestation = "unknown/unknown"

var (
	// platformPattern replaces platforms.Parse, which rejects variants such as v8.2 and
	// fills in a missing part from the machine that it runs on.
	platformPattern = regexp.MustCompile(`^([a-z0-9_.-]{1,32})/([a-z0-9_.-]{1,32})(?:/([a-z0-9_.-]{1,32}))?$`)
	// rankedVariant matches the variants for which containerd's order of preference applies.
	rankedVariant = regexp.MustCompile(`/(amd64/v[2-4]|arm/v[5-8])$`)
)

// ParsePlatform returns the canonical form of OS/ARCH[/VARIANT], in which
// linux/x86_64 is linux/amd64, linux/arm64/v8 is linux/arm64 and linux/arm is
// linux/arm/v7.
//
// Canonical forms are stored in records and sent to other peers, so they must
// be the same in every release.
func ParsePlatform(s string) (string, error) {
	match := platformPattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(s)))
	if match == nil {
		return "", fmt.Errorf("platform %.100q is not valid: want OS/ARCH or OS/ARCH/VARIANT, such as linux/arm64", s)
	}
	given := platforms.Platform{OS: match[1], Architecture: match[2], Variant: match[3]}
	if _, err := strconv.ParseUint(given.Variant, 10, 8); err == nil {
		given.Variant = "v" + given.Variant
	}
	normal := platforms.Normalize(given)
	// The canonical form differs from containerd's in these two cases, and in leaving the OS as it is given.
	if given.Architecture == "i386" {
		normal.Variant = given.Variant
	}
	if normal.Architecture == "arm64" && normal.Variant == "v8.0" {
		normal.Variant = ""
	}
	return strings.TrimSuffix(given.OS+"/"+normal.Architecture+"/"+normal.Variant, "/"), nil
}

func (p *wirePlatform) canonical() string {
	if p == nil || (p.OS == "" && p.Architecture == "") {
		return ""
	}
	// A runtime assumes its own operating system when an entry names none.
	name := cmp.Or(p.OS, "linux") + "/" + p.Architecture + "/" + p.Variant
	platform, err := ParsePlatform(strings.TrimSuffix(name, "/"))
	if err != nil {
		return attestation // an invalid platform, like an attestation, matches no node
	}
	return platform
}

// Choose returns, in the index's order, the entries that a node of that
// platform may need: those that match it best, and those that name no platform.
// Several match equally when an image comes in more than one compression, or
// for more than one version of Windows.
func Choose(platform string, children []Descriptor) []Descriptor {
	best := bestPlatform(platform, children)
	var chosen []Descriptor
	for _, child := range children {
		if child.Platform == "" || child.Platform == best {
			chosen = append(chosen, child)
		}
	}
	return chosen
}

// bestPlatform returns the platform among children that containerd prefers on the given one, or "" if none can run there.
func bestPlatform(platform string, children []Descriptor) string {
	platform, err := ParsePlatform(platform)
	if err != nil || platform == attestation {
		return ""
	}
	node := splitPlatform(platform)
	// A node with any other variant runs only that variant and the plain architecture.
	ranked := node.Variant == "" || rankedVariant.MatchString(platform)
	preference := platforms.Only(node)
	best := ""
	for _, child := range children {
		offered := splitPlatform(child.Platform)
		switch {
		case child.Platform == platform:
			return platform
		case offered.OS != node.OS:
		case !ranked:
			if offered.Architecture == node.Architecture && offered.Variant == "" {
				best = child.Platform
			}
		case preference.Less(offered, splitPlatform(best)):
			best = child.Platform
		}
	}
	return best
}

// splitPlatform returns the parts of a canonical platform.
func splitPlatform(platform string) platforms.Platform {
	os, machine, _ := strings.Cut(platform, "/")
	architecture, variant, _ := strings.Cut(machine, "/")
	return platforms.Platform{OS: os, Architecture: architecture, Variant: variant}
}
