package mesh

import (
	"crypto/ed25519"
	"errors"
	"fmt"

	"github.com/fxamacker/cbor/v2"
	"github.com/hashicorp/memberlist"
)

// maxMetaSize leaves room for the numbers to grow: memberlist panics past its limit.
const maxMetaSize = memberlist.MetaMaxSize - 64

var errLongZone = errors.New("the zone's name is too long to gossip; use at most 253 characters")

// meta is what a peer gossips about itself. Peers that share no version of the protocol
// still read it, so fields may be added, but none may be removed or change its meaning.
type meta struct {
	// Protocol is the oldest version that the peer speaks.
	Protocol int               `cbor:"1,keyasint"`
	Key      ed25519.PublicKey `cbor:"2,keyasint"`
	Boot     int64             `cbor:"3,keyasint"` // tells a restart from a pause
	Zone     string            `cbor:"4,keyasint,omitempty"`
	Platform string            `cbor:"5,keyasint"`
	CallPort uint16            `cbor:"6,keyasint"`
	BlobPort uint16            `cbor:"7,keyasint"`
	Capacity int64             `cbor:"8,keyasint"`
	Room     int64             `cbor:"9,keyasint"`
	Draining bool              `cbor:"10,keyasint,omitempty"`
	// Leaving is announced first, because memberlist reports leaving and dying alike.
	Leaving bool `cbor:"11,keyasint,omitempty"`
	Durable bool `cbor:"12,keyasint,omitempty"`
	// NewestProtocol is left out when it is the same as Protocol.
	NewestProtocol int          `cbor:"13,keyasint,omitempty"`
	Capabilities   Capabilities `cbor:"14,keyasint,omitempty"`
}

func (m meta) versions() Versions {
	return Versions{Min: m.Protocol, Max: max(m.Protocol, m.NewestProtocol)}
}

func (m meta) speaking(versions Versions) meta {
	m.Protocol = versions.Min
	m.NewestProtocol = 0
	if versions.Max != versions.Min {
		m.NewestProtocol = versions.Max
	}
	return m
}

// fits leaves the versions and capabilities to the spare room, so that any zone that the first release took still fits.
func (m meta) fits() bool {
	m.NewestProtocol = 0
	m.Capabilities = 0
	return len(m.encode()) <= maxMetaSize
}

func (m meta) with(offer Offer) meta {
	m.Capacity, m.Room, m.Draining, m.Durable = offer.Capacity, offer.Room, offer.Draining, offer.Durable
	return m
}

func (m meta) encode() []byte {
	data, _ := cbor.Marshal(m) // plain fields always encode
	return data
}

// decodeMeta returns what could be read, and an error if a peer that speaks ours cannot work with this one.
func decodeMeta(data []byte, ours Versions) (meta, error) {
	var m meta
	if err := cbor.Unmarshal(data, &m); err != nil {
		return m, fmt.Errorf("its gossip is unreadable: %w", err)
	}
	if !m.versions().overlaps(ours) {
		return m, fmt.Errorf("it speaks peer protocol %s, and this peer speaks %s", m.versions(), ours)
	}
	if len(m.Key) != ed25519.PublicKeySize {
		return m, errors.New("it has no valid key")
	}
	return m, nil
}
