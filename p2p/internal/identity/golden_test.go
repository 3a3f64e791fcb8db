package identity

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func TestGoldenIdentity(t *testing.T) {
	ring, err := secret.Parse([]byte(strings.Repeat("x", 32) + "\n" + strings.Repeat("y", 32)))
	require.NoError(t, err)
	id, err := New(ed25519.NewKeyFromSeed(bytes.Repeat([]byte{7}, ed25519.SeedSize)), ring)
	require.NoError(t, err)

	certificate, err := x509.ParseCertificate(id.current.Load().certificate.Certificate[0])
	require.NoError(t, err)
	golden.Equal(t, "identity", fmt.Sprintf("peer ID %s\nproof %x\ncertificate %s\n", PeerID(id.Public), id.Proof(), certificate.Subject))

	released, err := x509.ParseCertificate(golden.Read(t, "certificate", func() []byte { return certificate.Raw }))
	require.NoError(t, err)
	key, err := id.Verify(tls.ConnectionState{PeerCertificates: []*x509.Certificate{released}})
	require.NoError(t, err)
	assert.Equal(t, id.Public, key)
}
