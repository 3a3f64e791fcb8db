package mesh

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
)

func TestGoldenCalls(t *testing.T) {
	golden.Call[struct{}, struct{}](t, "ping", struct{}{}, struct{}{})
	golden.Call[struct{}, int64](t, "probe.clock", struct{}{}, 1_700_000_000_000_000_001)
	golden.Call[struct{}, []Port](t, "probe.back", struct{}{}, []Port{{Name: "UDP 7440", Failure: "no answer"}, {Name: "TCP 7440"}})
	golden.Call[retirement, struct{}](t, "peer.retire", retirement{Name: "node-1", Boot: 1_700_000_000_000_000_001}, struct{}{})
}

func TestGoldenProtocols(t *testing.T) {
	m := start(t, "a", "x", via())
	spoken := []string{rpc.SecurityProtocol}
	for _, id := range m.calls.Protocols() {
		if strings.HasPrefix(id, "/kuik-mesh/") {
			spoken = append(spoken, id)
		}
	}
	slices.Sort(spoken)
	protocols := golden.Read(t, "protocols", func() []byte { return []byte(strings.Join(spoken, "\n") + "\n") })
	assert.Subset(t, spoken, strings.Fields(string(protocols)))
}
