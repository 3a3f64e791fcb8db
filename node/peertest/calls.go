//go:build e2e

package peertest

import (
	"crypto/sha256"

	"github.com/fxamacker/cbor/v2"
	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/metadata"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// These are calls of the peer protocol, with the fields that played peers use. The packages that serve them do not export them.
var (
	lookupCall  = mesh.Method[lookupRequest, []record.Entry]{Name: "records.lookup", Datagrams: true}
	pushCall    = mesh.Method[[]record.Entry, struct{}]{Name: "records.push", Datagrams: true}
	readCall    = mesh.Method[readRequest, readReply]{Name: "records.read", Datagrams: true}
	relayCall   = mesh.Method[[]record.Entry, struct{}]{Name: "records.relay", Datagrams: true}
	enlistCall  = mesh.Method[enlistRequest, []record.Entry]{Name: "records.enlist", Datagrams: true}
	joinCall    = mesh.Method[joinRequest, joinReply]{Name: "tags.join", Datagrams: true}
	reportCall  = mesh.Method[batchReport, struct{}]{Name: "tags.report", Datagrams: true}
	summaryCall = mesh.Method[cbor.RawMessage, struct{}]{Name: "records.summary", Datagrams: true}
	offerCall   = mesh.Method[[]offer, []offerReply]{Name: "copy.offer"}
	adviseCall  = mesh.Method[adviseRequest, wave.Advice]{Name: "wave.advise", Datagrams: true}
)

type lookupRequest struct {
	Query metadata.Query `cbor:"Query"`
}

type readRequest struct {
	Query metadata.Query `cbor:"1,keyasint"`
}

type readReply struct {
	Entries       []record.Entry `cbor:"1,keyasint,omitempty"`
	Authoritative bool           `cbor:"2,keyasint,omitempty"`
}

type enlistRequest struct {
	Update record.Entry `cbor:"1,keyasint"`
}

type joinRequest struct {
	Subject [sha256.Size]byte `cbor:"1,keyasint"`
}

// joinReply is empty for a caller that is to ask upstream for itself alone.
type joinReply struct {
	Answer *tagAnswer `cbor:"1,keyasint,omitempty"`
	Batch  uint64     `cbor:"2,keyasint,omitempty"`
}

type batchReport struct {
	Batch  uint64    `cbor:"1,keyasint"`
	Answer tagAnswer `cbor:"2,keyasint"`
}

type tagAnswer struct {
	Digest    digest.Digest `cbor:"1,keyasint"`
	Size      int64         `cbor:"2,keyasint"`
	MediaType string        `cbor:"3,keyasint"`
}

type offer struct {
	Image record.Entry `cbor:"Image"`
}

// offerReply is 0 for an offer that is accepted.
type offerReply uint8

type adviseRequest struct {
	Key    coordinator.Key `cbor:"Key"`
	Report wave.Report     `cbor:"Report"`
}
