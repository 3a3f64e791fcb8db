package manifest

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

var sum = digest.FromString("content")

// descriptor is valid JSON for one, with more fields appended.
func descriptor(more string) string { return fmt.Sprintf(`{"digest": %q, "size": 7%s}`, sum, more) }

func TestParseListsEverythingAnImageNeeds(t *testing.T) {
	image := testregistry.NewImage(testregistry.Spec{
		Layers: []int64{9}, Platforms: []string{"linux/arm64/v8", "linux/arm"}, Attestation: true, Nested: true, Algorithm: digest.SHA512,
	})
	var platforms []string
	var blobBytes int64
	for _, m := range image.Manifests {
		parsed, err := Parse(m.MediaType, m.Bytes())
		require.NoError(t, err)
		for _, child := range parsed.Children {
			platforms = append(platforms, child.Platform)
		}
		for _, blob := range parsed.Blobs {
			blobBytes += blob.Size
		}
	}
	assert.Equal(t, []string{"linux/arm64", "linux/arm/v7", "unknown/unknown", ""}, platforms)
	assert.Equal(t, image.Size, blobBytes)
}

func TestParseToleratesWhatItDoesNotKnow(t *testing.T) {
	chart := "application/vnd.cncf.helm.config.v1+json"
	foreign := "application/vnd.docker.image.rootfs.foreign.diff.tar.gzip"
	parsed, err := Parse("application/x-new", fmt.Appendf(nil, `{"config": %s, "layers": [%s, %s, %s], "subject": %s, "new": [1]}`,
		descriptor(`, "mediaType": "`+chart+`"`), descriptor(`, "urls": ["https://a", "https://b"]`), descriptor(`, "mediaType": "`+foreign+`"`),
		descriptor(`, "urls": []`), descriptor("")))
	require.NoError(t, err)
	assert.Equal(t, Manifest{Blobs: []Descriptor{
		{Digest: sum, Size: 7, MediaType: chart},
		{Digest: sum, Size: 7, Foreign: true},
		{Digest: sum, Size: 7, MediaType: foreign, Foreign: true},
		{Digest: sum, Size: 7},
	}}, parsed)
}

func TestParseRefuses(t *testing.T) {
	list := func(n int) string {
		return `{"manifests": [` + strings.Repeat(descriptor("")+",", n-1) + descriptor("") + `]}`
	}
	_, err := Parse("", []byte(list(maxEntries)))
	require.NoError(t, err)
	for _, tc := range []struct{ mediaType, body, want string }{
		{"", "<html>", "invalid character"},
		{"", "null", "not a JSON object"},
		{"", `{"schemaVersion": 1}`, "schema 1"},
		{dockerSchema1 + "prettyjws", `{}`, "schema 1"},
		{"", `{"layers": {}}`, "in a list"},
		{"", `{"layers": [{"digest": "sha256:../../x"}]}`, "digest"},
		{"", `{"layers": [` + descriptor(`, "size": -1`) + `]}`, "size of -1"},
		{"", `{"layers": [` + descriptor(`, "size": 9223372036854775807`) + `]}`, "16 TiB"},
		{"", `{"layers": [` + descriptor("") + `], "manifests": [` + descriptor("") + `]}`, "both"},
		{v1.MediaTypeImageManifest, list(1), "lists manifests"},
		{v1.MediaTypeImageIndex + "; charset=utf-8", `{"config": ` + descriptor("") + `}`, "lists layers"},
		{"", list(maxEntries + 1), "more than 4096"},
		{"", "{}" + strings.Repeat(" ", MaxSize), "limit is 4194304"},
	} {
		_, err := Parse(tc.mediaType, []byte(tc.body))
		assert.ErrorContains(t, err, tc.want)
		assert.Equal(t, http.StatusUnprocessableEntity, oci.StatusOf(err))
	}
}

func TestParsePlatform(t *testing.T) {
	for given, want := range map[string]string{
		"\tLinux/X86_64\r\n": "linux/amd64", "linux/amd64/v1": "linux/amd64", "linux/amd64/v3": "linux/amd64/v3",
		"linux/aarch64/8": "linux/arm64", "linux/arm": "linux/arm/v7", "linux/armel": "linux/arm/v6",
		"amd64": "", "linux/": "", "a/b/c/d": "",
	} {
		got, err := ParsePlatform(given)
		assert.Equal(t, want, got)
		assert.Equal(t, want == "", err != nil, given)
	}
}

func TestChoose(t *testing.T) {
	for _, tc := range []struct{ name, node, offered, want string }{
		{"exact match only", "linux/amd64", "linux/386,linux/amd64,linux/amd64/v3,windows/amd64", "linux/amd64"},
		{"every compression", "linux/arm64/v8", "linux/arm64,linux/amd64,linux/arm64", "linux/arm64,linux/arm64"},
		{"newest that runs", "linux/arm64", "linux/arm/v5,linux/arm/v7", "linux/arm/v7"},
		{"never a newer one", "linux/arm/v6", "linux/arm/v7,linux/arm64,linux/arm/v5", "linux/arm/v5"},
		{"unknown variant", "linux/arm64/v9", "linux/amd64,linux/arm64", "linux/arm64"},
		{"entries without a platform", "linux/s390x", ",linux/s390x,unknown/unknown", ",linux/s390x"},
		{"never an attestation", "unknown/unknown", "unknown/unknown", ""},
		{"nothing fits", "linux/riscv64", "linux/amd64", ""},
	} {
		var children []Descriptor
		for platform := range strings.SplitSeq(tc.offered, ",") {
			children = append(children, Descriptor{Platform: platform})
		}
		var chosen []string
		for _, child := range Choose(tc.node, children) {
			chosen = append(chosen, child.Platform)
		}
		assert.Equal(t, tc.want, strings.Join(chosen, ","), tc.name)
	}
}

func FuzzManifest(f *testing.F) {
	for _, m := range testregistry.NewImage(testregistry.Spec{Layers: []int64{1}, Attestation: true}).Manifests {
		f.Add(m.MediaType, m.Bytes(), "linux/amd64")
	}
	f.Add("", []byte(`{"blobs": [`+descriptor(`, "urls": ["x"], "platform": {"architecture": "arm"}`)+`], "layers": null}`), "linux/armhf/7")
	f.Fuzz(func(t *testing.T, mediaType string, body []byte, platform string) {
		if canonical, err := ParsePlatform(platform); err == nil {
			again, err := ParsePlatform(canonical)
			require.NoError(t, err)
			require.Equal(t, canonical, again)
		}
		parsed, err := Parse(mediaType, body)
		if err != nil {
			require.Equal(t, http.StatusUnprocessableEntity, oci.StatusOf(err))
			return
		}
		require.True(t, len(parsed.Children) == 0 || len(parsed.Blobs) == 0)
		for _, d := range append(parsed.Children, parsed.Blobs...) {
			require.NoError(t, d.Digest.Validate())
			require.GreaterOrEqual(t, d.Size, int64(0))
		}
		for _, d := range Choose(platform, parsed.Children) {
			require.NotEqual(t, attestation, d.Platform)
		}
	})
}
