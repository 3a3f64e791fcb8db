package manifest

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Peers of different releases must agree on canonical platforms and on the entries that they choose from an index.
// This test compares with the first release's code, below, so that a new version of containerd's library cannot change either.
func TestPlatformsAgreeWithTheFirstRelease(t *testing.T) {
	systems := strings.Fields("linux Windows darwin macos unknown ..")
	architectures := strings.Fields("amd64 x86_64 x86-64 386 i386 arm armhf armel arm64 AArch64 ppc64le s390x riscv64 unknown")
	variants := append(strings.Fields("1 2 5 7 8 9 08 300 v1 v2 v3 v4 v5 v6 v7 v8 v9 V8 8.0 v8.0 v8.2 v9.0 power9 sse2 a/b"), "")
	var offered []Descriptor
	for _, system := range systems {
		for _, architecture := range architectures {
			for _, variant := range variants {
				given := strings.TrimSuffix(system+"/"+architecture+"/"+variant, "/")
				want, wantErr := releasedParsePlatform(given)
				got, err := ParsePlatform(given)
				require.Equal(t, want, got, given)
				require.Equal(t, wantErr == nil, err == nil, given)
				offered = append(offered, Descriptor{Platform: got})
			}
		}
	}
	slices.SortFunc(offered, func(a, b Descriptor) int { return strings.Compare(a.Platform, b.Platform) })
	offered = slices.CompactFunc(offered, func(a, b Descriptor) bool { return a.Platform == b.Platform })

	// Removing the best entry again and again compares the complete order of preference.
	random := rand.New(rand.NewPCG(1, 1))
	for _, node := range offered {
		children := slices.Clone(offered)
		random.Shuffle(len(children), func(i, j int) { children[i], children[j] = children[j], children[i] })
		for {
			want := releasedBestPlatform(node.Platform, children)
			require.Equal(t, want, bestPlatform(node.Platform, children), node.Platform)
			if want == "" {
				break
			}
			children = slices.DeleteFunc(children, func(d Descriptor) bool { return d.Platform == want })
		}
	}
}

func releasedParsePlatform(s string) (string, error) {
	match := platformPattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(s)))
	if match == nil {
		return "", errors.New("not valid")
	}
	os, arch, variant := match[1], match[2], match[3]
	if _, err := strconv.ParseUint(variant, 10, 8); err == nil {
		variant = "v" + variant
	}
	switch arch {
	case "x86_64", "x86-64":
		arch = "amd64"
	case "aarch64":
		arch = "arm64"
	case "i386":
		arch = "386"
	case "armhf":
		arch, variant = "arm", "v7"
	case "armel":
		arch, variant = "arm", "v6"
	}
	switch arch + "/" + variant {
	case "amd64/v1", "arm64/v8", "arm64/v8.0":
		variant = ""
	case "arm/":
		variant = "v7"
	}
	return strings.TrimSuffix(os+"/"+arch+"/"+variant, "/"), nil
}

func releasedBestPlatform(platform string, children []Descriptor) string {
	platform, err := releasedParsePlatform(platform)
	if err != nil || platform == attestation {
		return ""
	}
	for _, candidate := range releasedRunnable(platform) {
		if slices.ContainsFunc(children, func(d Descriptor) bool { return d.Platform == candidate }) {
			return candidate
		}
	}
	return ""
}

// releasedRunnable lists what a canonical platform can run, in the order in which
// containerd prefers it.
func releasedRunnable(platform string) []string {
	os, machine, _ := strings.Cut(platform, "/")
	var older []string
	switch arch, _, _ := strings.Cut(machine, "/"); arch {
	case "amd64":
		older = []string{"amd64/v4", "amd64/v3", "amd64/v2", "amd64", "386"}
	case "arm64", "arm":
		older = []string{"arm64", "arm/v8", "arm/v7", "arm/v6", "arm/v5"}
	}
	if at := slices.Index(older, machine); at >= 0 {
		older = older[at+1:]
	} else if arch, _, hasVariant := strings.Cut(machine, "/"); hasVariant {
		// Of a variant that we do not know, we know only that it extends the plain architecture.
		older = []string{arch}
	}
	platforms := []string{platform}
	for _, machine := range older {
		platforms = append(platforms, os+"/"+machine)
	}
	return platforms
}
