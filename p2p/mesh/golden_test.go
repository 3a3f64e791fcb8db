package mesh

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func goldenKey() ed25519.PrivateKey {
	return ed25519.NewKeyFromSeed(bytes.Repeat([]byte{7}, ed25519.SeedSize))
}

func goldenMeta() meta {
	return meta{
		Protocol: 1, Key: goldenKey().Public().(ed25519.PublicKey), Boot: 1_700_000_000_000_000_001, Zone: "eu-west-1a", Platform: "linux/arm64",
		CallPort: 7441, BlobPort: 7442, Capacity: 20 << 30, Room: 3 << 30, Draining: true, Leaving: true, Durable: true,
	}
}

func TestGoldenGossip(t *testing.T) {
	assert.Equal(t, golden.CBOR(t, "meta", goldenMeta()), goldenMeta().encode())
}

func TestGoldenFrames(t *testing.T) {
	m := start(t, "a", "x", via())
	for name, message := range map[string]envelope{
		"frame-request": {Method: "echo", Body: []byte("\x62hi")},
		"frame-reply":   {Body: []byte("\x64a hi")},
		"frame-error":   {Error: "as asked"},
	} {
		frame, err := encodeFrame(message)
		require.NoError(t, err)
		decoded, err := readFrame(bytes.NewReader(golden.Equal(t, name, frame)))
		require.NoError(t, err)
		assert.Equal(t, message, decoded)
	}
	golden.CBOR(t, "envelope", envelope{Method: "echo", Error: "as asked", Body: []byte("\x62hi")})
	golden.Equal(t, "frame-reply", m.answerOne("", envelope{Method: "echo", Body: []byte("\x62hi")}))
	golden.Equal(t, "frame-error", m.answerOne("", envelope{Method: "echo", Body: []byte("\x64fail")}))
	golden.Equal(t, "frame-unknown-call", m.answerOne("", envelope{Method: "future"}))
}

func TestGoldenCalls(t *testing.T) {
	golden.Call[struct{}, struct{}](t, "ping", struct{}{}, struct{}{})
	golden.Call[struct{}, int64](t, "probe.clock", struct{}{}, 1_700_000_000_000_000_001)
	golden.Call[struct{}, []Port](t, "probe.back", struct{}{}, []Port{{Name: "UDP 7440", Failure: "no answer"}, {Name: "TCP 7440"}})
	golden.Call[retirement, struct{}](t, "peer.retire", retirement{Name: "node-1", Boot: 1_700_000_000_000_000_001}, struct{}{})
}

func TestGoldenDerivedValues(t *testing.T) {
	m, err := New(Config{Name: "a", Listen: "127.0.0.1:0", Key: goldenKey(), Ring: ringOf(t, "xy"), Log: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer m.Close(false)
	require.NoError(t, m.Start())

	proven := m.identity.current.Load()
	certificate, err := x509.ParseCertificate(proven.certificate.Certificate[0])
	require.NoError(t, err)
	golden.Equal(t, "gossip-keys", fmt.Sprintf("%x\n", m.keyring.GetKeys()))
	golden.Equal(t, "identity", fmt.Sprintf("peer ID %s\nproof %x\ncertificate %s\n", m.host.ID(), proven.proof, certificate.Subject))
	golden.Equal(t, "dht-keys", fmt.Sprintln(contentID("sha256:"+strings.Repeat("ab", 32)), contentID("docker.io/library/nginx")))

	released, err := x509.ParseCertificate(golden.Read(t, "certificate", func() []byte { return certificate.Raw }))
	require.NoError(t, err)
	key, err := m.Admit(tls.ConnectionState{PeerCertificates: []*x509.Certificate{released}})
	require.NoError(t, err)
	assert.Equal(t, goldenKey().Public(), key)

	spoken := []string{securityProtocol}
	for _, id := range m.host.Mux().Protocols() {
		if strings.HasPrefix(string(id), "/kuik-mesh/") {
			spoken = append(spoken, string(id))
		}
	}
	slices.Sort(spoken)
	protocols := golden.Read(t, "protocols", func() []byte { return []byte(strings.Join(spoken, "\n") + "\n") })
	assert.Subset(t, spoken, strings.Fields(string(protocols)))
}
