//go:build e2e

package compat

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/surface"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/tools"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/version"
)

func goAPIBreaks(t *testing.T, module, release, current string) []string {
	apidiff, err := tools.APIDiff(t.Context())
	require.NoError(t, err)
	breaks, err := surface.GoAPIBreaks(t.Context(), apidiff, module, release, current, t.TempDir())
	require.NoError(t, err)
	return breaks
}

func TestCompatSurfaceGoAPI(t *testing.T) {
	version.EachRelease(t, func(t *testing.T, release, checkout version.Version) {
		for _, message := range goAPIBreaks(t, "github.com/kuik-mesh/kuik-mesh", release.Source, checkout.Source) {
			t.Error(message)
		}
	})
}

func TestCompatSurfaceGoAPIFindsBreaks(t *testing.T) {
	module := func(api, internalPackage string) string {
		root := t.TempDir()
		for name, text := range map[string]string{
			"go.mod":                                "module example.com/m\ngo 1.26",
			"api/api.go":                            "package api\n" + api,
			"internal/" + internalPackage + "/p.go": "package p\nfunc F() {}",
		} {
			require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o700))
			require.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(text), 0o600))
		}
		return root
	}
	release := module(`const CodeAlone = "Alone"; func Pull() {}`, "before")
	assert.Empty(t, goAPIBreaks(t, "example.com/m", release, module(`const CodeAlone = "Alone"; func Pull() {}; func Push() {}`, "after")))
	breaks := strings.Join(goAPIBreaks(t, "example.com/m", release, module(`const CodeAlone = "Isolated"`, "before")), "\n")
	assert.Contains(t, breaks, "Pull: removed")
	assert.Contains(t, breaks, "CodeAlone: value changed")
}

func TestCompatSurfaceJSONOfGoTypes(t *testing.T) {
	compareSurfaces(t, func(t *testing.T, observed, _ version.Version) surface.Surface {
		found := surface.Surface{}
		require.NoError(t, found.AddGoTypes(t.Context(), observed.Source))
		return found
	})
}
