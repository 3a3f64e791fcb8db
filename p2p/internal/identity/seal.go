package identity

import (
	"crypto/aes"
	"crypto/cipher"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const sealUse = "datagram calls v1"

func sealersOf(ring secret.Ring) ([]cipher.AEAD, error) {
	var sealers []cipher.AEAD
	for _, key := range ring.Keys(sealUse) {
		block, err := aes.NewCipher(key)
		if err != nil {
			return nil, err
		}
		sealer, err := cipher.NewGCMWithRandomNonce(block)
		if err != nil {
			return nil, err
		}
		sealers = append(sealers, sealer)
	}
	return sealers, nil
}

// Seal encrypts a message with the first secret of the ring, and appends the result to prefix.
// The recipient is authenticated with it, so that no other peer acts on a message that reaches it by mistake.
func (id *Identity) Seal(prefix, message []byte, recipient peer.ID) []byte {
	return id.current.Load().sealers[0].Seal(prefix, nil, message, []byte(recipient))
}

// Open decrypts a message that was sealed for the recipient with any secret of the ring.
func (id *Identity) Open(sealed []byte, recipient peer.ID) ([]byte, error) {
	for _, sealer := range id.current.Load().sealers {
		if message, err := sealer.Open(nil, nil, sealed, []byte(recipient)); err == nil {
			return message, nil
		}
	}
	return nil, ErrOtherSecret
}
