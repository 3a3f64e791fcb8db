package requestauth

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func TestGoldenSealing(t *testing.T) {
	const path, nonce, body = "/v1/pins", "a nonce", `{"owner":"cli"}`
	ring, err := secret.Parse([]byte("0123456789abcdef0123456789abcdef"))
	require.NoError(t, err)

	assert.True(t, Accepts(ring, golden.Equal(t, "token", Token(ring))))
	issued, err := json.Marshal(Nonce{Nonce: nonce})
	require.NoError(t, err)
	golden.Equal(t, "nonce", fmt.Sprintf("%s\n%s\n%s\n", NoncePath, NonceHeader, issued))

	// Sealing is random. What opens both the released bytes and today's shows that they have one format.
	request := func() []byte { return Encrypt(ring, path, nonce, []byte(body)) }
	for _, sealed := range [][]byte{golden.Read(t, "request", request), request()} {
		opened, err := Decrypt(ring, path, nonce, sealed)
		require.NoError(t, err)
		assert.Equal(t, body, string(opened))
	}

	stream := func() []byte {
		var sealed bytes.Buffer
		w := NewWriter(&sealed, ring, path, nonce)
		_, firstErr := io.WriteString(w, "first ")
		_, secondErr := io.WriteString(w, "second")
		require.NoError(t, errors.Join(firstErr, secondErr, w.Close()))
		return sealed.Bytes()
	}
	for _, sealed := range [][]byte{golden.Read(t, "stream", stream), stream()} {
		opened, err := io.ReadAll(NewReader(bytes.NewReader(sealed), ring, path, nonce))
		require.NoError(t, err)
		assert.Equal(t, "first second", string(opened))
	}
}
