package endpoint

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

const (
	keySize = 32
	// tokenFormat is authenticated with each token, so that a peer rejects a format that it does not know instead of
	// misreading it.
	tokenFormat = "kuik-mesh pull token 1"
)

// claims are the content of a token. The peer stores nothing about a token, so tokens use no memory and survive a
// restart.
type claims struct {
	caller     Caller
	registries []string
	expires    time.Time
}

type tokenCipher struct{ aead cipher.AEAD }

func newTokenCipher(key []byte) tokenCipher {
	if len(key) != keySize {
		panic(fmt.Sprintf("endpoint: the token key has %d bytes, not %d", len(key), keySize))
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		panic(err)
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		panic(err)
	}
	return tokenCipher{aead}
}

func (t tokenCipher) encrypt(c claims) string {
	return base64.RawURLEncoding.EncodeToString(t.aead.Seal(nil, nil, c.encode(), []byte(tokenFormat)))
}

func (t tokenCipher) decrypt(token string, now time.Time) (claims, bool) {
	encrypted, err := base64.RawURLEncoding.DecodeString(token)
	if err != nil {
		return claims{}, false
	}
	plain, err := t.aead.Open(nil, nil, encrypted, []byte(tokenFormat))
	if err != nil {
		return claims{}, false
	}
	c, ok := decodeClaims(plain)
	if !ok || !now.Before(c.expires) {
		return claims{}, false
	}
	return c, true
}

// encode writes the expiry and then length-prefixed strings. JSON would corrupt a password that is not UTF-8.
func (c claims) encode() []byte {
	credential := c.caller.Credential
	plain := binary.BigEndian.AppendUint64(nil, uint64(c.expires.Unix()))
	fields := []string{c.caller.Session, credential.Username, credential.Password, credential.IdentityToken}
	for _, field := range append(fields, c.registries...) {
		plain = append(binary.AppendUvarint(plain, uint64(len(field))), field...)
	}
	return plain
}

func decodeClaims(plain []byte) (claims, bool) {
	if len(plain) < 8 {
		return claims{}, false
	}
	var fields []string
	for rest := plain[8:]; len(rest) > 0; {
		length, width := binary.Uvarint(rest)
		if width <= 0 || length > uint64(len(rest)-width) {
			return claims{}, false
		}
		rest = rest[width:]
		fields = append(fields, string(rest[:length]))
		rest = rest[length:]
	}
	if len(fields) < 4 {
		return claims{}, false
	}
	credential := oci.Credential{Username: fields[1], Password: fields[2], IdentityToken: fields[3]}
	return claims{
		caller:     Caller{Session: fields[0], Credential: credential},
		registries: fields[4:],
		expires:    time.Unix(int64(binary.BigEndian.Uint64(plain)), 0),
	}, true
}
