package coordinator

import (
	"testing"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

func TestGoldenAdvice(t *testing.T) {
	sequence := wave.Ticket{Zone: 2, Start: 1_700_000_000_000_000_001, Peer: "node-1"}
	report := wave.Report{
		Peer: "node-1", Zone: "a", State: wave.Following, Ticket: sequence, Parent: "node-2", Offset: 1 << 20, Size: 5 << 30,
		Passing: true, Unable: true, Avoid: []string{"node-3"}, Hints: []wave.Holder{{Peer: "node-4", Zone: "b"}},
	}
	golden.Call[request, wave.Advice](t, "wave.advise",
		request{Key: Key{Scope: "docker.io", Digest: "sha256:ab"}, Report: report},
		wave.Advice{Ticket: sequence, Parent: "node-2", Lease: true, Wait: true, Common: true, Next: 1500 * time.Millisecond})
	golden.CBOR(t, "states", []wave.State{wave.Seeking, wave.Following, wave.Leading, wave.Complete, wave.Abandoned})
}

func TestGoldenAdviceOfFurtherSources(t *testing.T) {
	golden.CBOR(t, "report.sources", wave.Report{
		Peer: "node-1", State: wave.Following, Parent: "node-2", Offset: 16 << 20, Size: 5 << 30,
		Oldest: 8 << 20, Parallel: true, Ahead: 3 << 20, Slow: true,
	})
	golden.CBOR(t, "report.stalled", wave.Report{Peer: "node-1", Parent: "node-2", Avoid: []string{"node-2"}, ParentStalled: true})
	golden.CBOR(t, "advice.sources", wave.Advice{Parent: "node-2", Spare: [3]string{"node-3", "node-4"}, UseUpstream: true})
	golden.CBOR(t, "advice.quiet", wave.Advice{Parent: "node-2", Next: time.Second, Quiet: true})
}
