package manifest

import (
	"cmp"
	"encoding/json"
	"strings"

	v1 "github.com/opencontainers/image-spec/specs-go/v1"
)

const draftArtifact = "application/vnd.oci.artifact.manifest.v1+json"

// IsMediaType reports whether a Content-Type is one of those that OCI and Docker define for manifests and indexes.
func IsMediaType(contentType string) bool {
	switch baseType(contentType) {
	case v1.MediaTypeImageIndex, v1.MediaTypeImageManifest, dockerList, dockerManifest, draftArtifact:
		return true
	}
	return false
}

func baseType(contentType string) string {
	base, _, _ := strings.Cut(contentType, ";")
	return strings.TrimSpace(base)
}

// Identify reports whether body is a manifest, and not other JSON such as a gateway's notice, and returns the media type
// to serve it with. That is contentType, unless it is missing or generic, or the manifest contradicts it. Parse may
// still reject the manifest.
func Identify(contentType string, body []byte) (mediaType string, isManifest bool) {
	var fields struct {
		SchemaVersion                              int
		MediaType                                  string
		Manifests, Config, Layers, Blobs, FSLayers json.RawMessage
	}
	if err := json.Unmarshal(body, &fields); err != nil {
		return cmp.Or(contentType, v1.MediaTypeImageManifest), false
	}
	base := baseType(contentType)
	if strings.HasPrefix(base, dockerSchema1) || fields.SchemaVersion == 1 && fields.FSLayers != nil {
		return cmp.Or(contentType, dockerSchema1+"json"), fields.SchemaVersion == 1
	}
	hasChildren := fields.Manifests != nil
	hasBlobs := fields.Config != nil || fields.Layers != nil || fields.Blobs != nil
	switch {
	case IsMediaType(fields.MediaType):
		isManifest = true
	case fields.SchemaVersion == 2:
		isManifest = hasChildren || hasBlobs || isVendorType(fields.MediaType) || IsMediaType(base)
	default:
		parsed, _ := parse("", body) // what cannot be parsed lists nothing
		isManifest = len(parsed.Children)+len(parsed.Blobs) > 0
	}
	switch {
	case IsMediaType(fields.MediaType) && baseType(fields.MediaType) != base:
		return baseType(fields.MediaType), isManifest
	case isVendorType(base) && (hasChildren && hasBlobs || checkKind(base, hasChildren, hasBlobs) == nil):
		return contentType, isManifest
	case isVendorType(fields.MediaType):
		return fields.MediaType, isManifest
	case hasChildren:
		return v1.MediaTypeImageIndex, isManifest
	default:
		return v1.MediaTypeImageManifest, isManifest
	}
}

// isVendorType reports whether mediaType names a specific format, unlike application/json, and is valid in a header.
func isVendorType(mediaType string) bool {
	invalid := func(r rune) bool { return r <= ' ' || r > '~' }
	return strings.HasPrefix(mediaType, "application/vnd.") && len(mediaType) <= maxMediaType && !strings.ContainsFunc(mediaType, invalid)
}
