package endpoint

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

// A runtime goes on using its token when the peer is upgraded or rolled back.
func TestGoldenToken(t *testing.T) {
	s := newTokenCipher(bytes.Repeat([]byte{7}, 32))
	want := claims{
		caller:     Caller{Session: "session", Credential: oci.Credential{Username: "user", Password: "password", IdentityToken: "refresh"}},
		registries: []string{"docker.io", "quay.io"},
		expires:    time.Unix(1_700_000_000, 0),
	}
	golden.Equal(t, "claims", want.encode())
	token := golden.Read(t, "token", func() []byte { return []byte(s.encrypt(want)) })
	got, ok := s.decrypt(string(token), want.expires.Add(-time.Second))
	require.True(t, ok)
	assert.Equal(t, want, got)
}
