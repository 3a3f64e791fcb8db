//go:build e2e

package peertest

import (
	"github.com/fxamacker/cbor/v2"

	"github.com/kuik-mesh/kuik-mesh/node/internal/metadata"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// These are calls of the peer protocol, with the fields that played peers use. The packages that serve them do not export them.
var (
	lookupCall  = mesh.Method[lookupRequest, []record.Entry]{Name: "records.lookup"}
	pushCall    = mesh.Method[[]record.Entry, struct{}]{Name: "records.push"}
	summaryCall = mesh.Method[cbor.RawMessage, struct{}]{Name: "records.summary"}
	offerCall   = mesh.Method[[]offer, []offerReply]{Name: "copy.offer"}
	adviseCall  = mesh.Method[adviseRequest, wave.Advice]{Name: "wave.advise"}
)

type lookupRequest struct {
	Query metadata.Query `cbor:"Query"`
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
