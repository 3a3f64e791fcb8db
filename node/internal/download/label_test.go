package download

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzLabel(f *testing.F) {
	f.Add("private registry.example:5000/public app")
	f.Add("public docker.io/library/nginx")
	f.Add("")
	f.Fuzz(func(t *testing.T, text string) {
		parsed := parseLabel(text)
		require.True(t, !parsed.public || strings.HasPrefix(text, "public"), "a label became public by accident")
		require.Equal(t, parsed, parseLabel(parsed.String()))
	})
}
