package membership

import (
	"crypto/ed25519"
	"errors"
	"fmt"

	"github.com/cespare/xxhash/v2"
	"github.com/fxamacker/cbor/v2"
	"github.com/hashicorp/memberlist"
)

// maxMetaSize leaves room for the numbers to grow, because memberlist panics past its limit.
const maxMetaSize = memberlist.MetaMaxSize - 64

// Meta is what a peer gossips about itself. Peers that share no version of the protocol
// still read it, so fields may be added, but none may be removed or change its meaning.
type Meta struct {
	// Protocol is the oldest version that the peer speaks.
	Protocol int               `cbor:"1,keyasint"`
	Key      ed25519.PublicKey `cbor:"2,keyasint"`
	// Boot is when the process started. It distinguishes a restart from a pause.
	Boot     int64  `cbor:"3,keyasint"`
	Zone     string `cbor:"4,keyasint,omitempty"`
	Platform string `cbor:"5,keyasint"`
	CallPort uint16 `cbor:"6,keyasint"`
	BlobPort uint16 `cbor:"7,keyasint"`
	Capacity int64  `cbor:"8,keyasint"`
	Room     int64  `cbor:"9,keyasint"`
	Draining bool   `cbor:"10,keyasint,omitempty"`
	// Leaving is gossiped just before a peer leaves, because memberlist reports leaving and dying alike.
	Leaving bool `cbor:"11,keyasint,omitempty"`
	Durable bool `cbor:"12,keyasint,omitempty"`
	// NewestProtocol is left out when it is the same as Protocol.
	NewestProtocol int          `cbor:"13,keyasint,omitempty"`
	Capabilities   Capabilities `cbor:"14,keyasint,omitempty"`
	Cluster        ClusterID    `cbor:"15,keyasint,omitempty"`
	// Datagrams means that the peer answers calls that come in datagrams.
	Datagrams bool `cbor:"16,keyasint,omitempty"`
}

// ClusterID tells apart meshes that may have the same secret. A peer with none, which is 0, belongs with any.
type ClusterID uint64

// ClusterIDOf hashes the operator's name for a cluster, so that one of any length fits in the gossip. It is part of the peer protocol.
func ClusterIDOf(name string) ClusterID {
	if name == "" {
		return 0
	}
	return ClusterID(max(1, xxhash.Sum64String(name)))
}

// DecodeCluster returns the Cluster of an encoded Meta, or 0 if that is unreadable.
func DecodeCluster(data []byte) ClusterID {
	var m struct {
		Cluster ClusterID `cbor:"15,keyasint"`
	}
	if cbor.Unmarshal(data, &m) != nil {
		return 0
	}
	return m.Cluster
}

// Versions returns the versions of the peer protocol that the peer speaks.
func (m Meta) Versions() Versions {
	return Versions{Min: m.Protocol, Max: max(m.Protocol, m.NewestProtocol)}
}

// SetVersions is the inverse of Versions.
func (m *Meta) SetVersions(versions Versions) {
	m.Protocol = versions.Min
	m.NewestProtocol = 0
	if versions.Max != versions.Min {
		m.NewestProtocol = versions.Max
	}
}

// SetZone changes the zone, unless that would make m too large to gossip.
func (m *Meta) SetZone(zone string) error {
	changed := *m
	changed.Zone = zone
	// The fields that came later go in the spare room, so that every zone that the first release accepted still fits.
	changed.NewestProtocol = 0
	changed.Capabilities = 0
	changed.Cluster = 0
	changed.Datagrams = false
	if len(changed.Encode()) > maxMetaSize {
		return errors.New("the zone's name is too long to gossip; use at most 253 characters")
	}
	m.Zone = zone
	return nil
}

// Encode returns m as it is gossiped.
func (m Meta) Encode() []byte {
	data, _ := cbor.Marshal(m) // plain fields always encode
	return data
}

// DecodeMeta returns as much as it can read, and an error if a peer that speaks our versions cannot work with the sender.
func DecodeMeta(data []byte, ours Versions) (Meta, error) {
	var m Meta
	if err := cbor.Unmarshal(data, &m); err != nil {
		return m, fmt.Errorf("its gossip is unreadable: %w", err)
	}
	if !m.Versions().overlaps(ours) {
		return m, fmt.Errorf("it speaks peer protocol %s, and this peer speaks %s", m.Versions(), ours)
	}
	if len(m.Key) != ed25519.PublicKeySize {
		return m, errors.New("it has no valid key")
	}
	return m, nil
}
