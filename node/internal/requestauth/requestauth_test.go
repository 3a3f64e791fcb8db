package requestauth

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func TestAStreamThatIsCutOrReorderedDoesNotOpen(t *testing.T) {
	ring, err := secret.Parse(secret.Generate())
	require.NoError(t, err)
	var sealed bytes.Buffer
	w, text := NewWriter(&sealed, ring, "/v1/import", "nonce"), bytes.Repeat([]byte("x"), 2*pieceSize)
	_, err = w.Write(text)
	require.NoError(t, err)
	frame := sealed.Len() / 2
	require.NoError(t, w.Close())
	open := func(data []byte) ([]byte, error) {
		return io.ReadAll(NewReader(bytes.NewReader(data), ring, "/v1/import", "nonce"))
	}
	got, err := open(sealed.Bytes())
	require.NoError(t, err)
	require.True(t, bytes.Equal(text, got))
	_, err = open(sealed.Bytes()[:2*frame])
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	_, err = open(sealed.Bytes()[frame:])
	require.ErrorIs(t, err, ErrOtherSecret)
}

func FuzzOpen(f *testing.F) {
	ring, err := secret.Parse([]byte("0123456789abcdef0123456789abcdef"))
	require.NoError(f, err)
	const body = `{"password":"hunter2"}`
	sealed := Encrypt(ring, "/v1/fetch", "nonce", []byte(body))
	require.NotContains(f, string(sealed), "hunter2")
	f.Add("nonce", sealed)
	f.Add("", []byte{})
	f.Fuzz(func(t *testing.T, nonce string, data []byte) {
		_, err := io.ReadAll(NewReader(bytes.NewReader(data), ring, "/v1/import", nonce))
		require.Error(t, err)
		if opened, err := Decrypt(ring, "/v1/fetch", nonce, data); err == nil {
			require.Equal(t, []string{"nonce", body}, []string{nonce, string(opened)})
		}
	})
}
