package manifest

import (
	"testing"

	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
)

func TestOtherJSONIsNoManifest(t *testing.T) {
	for _, body := range []string{
		`{}`, `[]`, `null`, `"ok"`, `<html>`, `{"message": "closed"}`, `{"errors": [{"code": "DENIED"}]}`,
		`{"config": {"theme": "dark"}}`, `{"layers": ["roads"]}`, `{"schemaVersion": 1, "message": "up"}`,
	} {
		for _, contentType := range []string{"", "application/json", v1.MediaTypeImageManifest} {
			_, isManifest := Identify(contentType, []byte(body))
			assert.False(t, isManifest, "%s as %s", body, contentType)
		}
	}
}

func TestAManifestIsServedWithItsTrueType(t *testing.T) {
	const custom, index, image = "application/vnd.example.thing+json", v1.MediaTypeImageIndex, v1.MediaTypeImageManifest
	withConfig := `{"schemaVersion": 2, "config": ` + descriptor("") + `}`
	for _, tc := range []struct{ contentType, body, want string }{
		{index, `{"schemaVersion": 2, "manifests": []}`, index},
		{"application/json", `{"schemaVersion": 2, "manifests": null}`, index},
		{image, `{"schemaVersion": 2, "manifests": [` + descriptor("") + `]}`, index},
		{index, withConfig, image},
		{"text/plain", withConfig, image},
		{custom, withConfig, custom},
		{image, `{"schemaVersion": 2, "mediaType": "` + dockerManifest + `"}`, dockerManifest},
		{"", `{"mediaType": "` + draftArtifact + `", "artifactType": "a/b"}`, draftArtifact},
		{"", `{"schemaVersion": 2, "mediaType": "` + custom + `"}`, custom},
		{"", `{"layers": [` + descriptor("") + `]}`, image},
		{index + "; charset=utf-8", `{"schemaVersion": 2, "mediaType": "` + index + `"}`, index + "; charset=utf-8"},
	} {
		got, isManifest := Identify(tc.contentType, []byte(tc.body))
		assert.True(t, isManifest, tc.body)
		assert.Equal(t, tc.want, got, tc.body)
	}
}
