package identity

import (
	"crypto/ed25519"
	"crypto/tls"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func newIdentity(t *testing.T, letters ...string) *Identity {
	t.Helper()
	var text strings.Builder
	for _, letter := range letters {
		text.WriteString(strings.Repeat(letter, 32) + "\n")
	}
	ring, err := secret.Parse([]byte(text.String()))
	require.NoError(t, err)
	_, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	id, err := New(key, ring)
	require.NoError(t, err)
	return id
}

func TestAProofUsesTheFirstSecretAndEverySecretIsAccepted(t *testing.T) {
	old := newIdentity(t, "x")
	rotating := newIdentity(t, "y", "x")
	assert.True(t, rotating.Accepts(old.Public, old.Proof()))
	assert.False(t, old.Accepts(rotating.Public, rotating.Proof()))
}

func TestAProofIsValidOnlyForItsOwnKey(t *testing.T) {
	a := newIdentity(t, "x")
	b := newIdentity(t, "x")
	assert.True(t, a.Accepts(b.Public, b.Proof()))
	assert.False(t, a.Accepts(b.Public, a.Proof()))
}

func TestAConnectionWithoutACertificateIsRefused(t *testing.T) {
	_, err := newIdentity(t, "x").Verify(tls.ConnectionState{})
	require.ErrorIs(t, err, ErrOtherSecret)
}
