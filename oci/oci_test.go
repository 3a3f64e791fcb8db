package oci

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestACredentialIsNeverPrinted(t *testing.T) {
	credential := Credential{Username: "SECRET", Password: "SECRET", IdentityToken: "SECRET", RegistryToken: "SECRET"}
	var out bytes.Buffer
	fmt.Fprintf(&out, "%v %+v %#v %s", credential, credential, credential, credential)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("pull", "credential", credential)
	require.NoError(t, json.NewEncoder(&out).Encode(credential))
	assert.Contains(t, out.String(), "[credential]")
	assert.NotContains(t, out.String(), "SECRET")
}

func TestStatusOf(t *testing.T) {
	wrapped := fmt.Errorf("pulling: %w", Errorf(http.StatusNotFound, "MANIFEST_UNKNOWN", "no such tag"))
	assert.Equal(t, http.StatusNotFound, StatusOf(wrapped))
	assert.Zero(t, StatusOf(io.EOF))
	assert.Zero(t, StatusOf(nil))
}
