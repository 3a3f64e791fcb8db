package metadata

import (
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// bulkTimeout is for background calls that carry many records.
	bulkTimeout = 5 * time.Second
	// searchTimeout is longer than the peer timeout, for a pull that would otherwise fail or get an older image.
	searchTimeout = time.Second
	// batchBytes is roughly how much one message carries.
	batchBytes = 1 << 20
)

// calls are the store's calls between peers. Each pair on one line is one call with a shorter and a longer timeout.
type calls struct {
	lookup, search mesh.Method[lookupRequest, []record.Entry]
	publish, push  mesh.Method[[]record.Entry, struct{}]
	summary        mesh.Method[summaryRequest, summaryReply]
	difference     mesh.Method[differenceRequest, differenceReply]
	read           mesh.Method[readRequest, readReply]
	relay          mesh.Method[[]record.Entry, struct{}]
	enlist         mesh.Method[enlistRequest, []record.Entry]
}

func newCalls(peerTimeout time.Duration) calls {
	var c calls
	c.lookup = mesh.Method[lookupRequest, []record.Entry]{Name: "records.lookup", Patience: peerTimeout, Datagrams: true}
	c.search = mesh.Method[lookupRequest, []record.Entry]{Name: c.lookup.Name, Patience: max(peerTimeout, searchTimeout), Datagrams: true}
	c.publish = mesh.Method[[]record.Entry, struct{}]{Name: "records.push", Patience: peerTimeout, Datagrams: true}
	c.push = mesh.Method[[]record.Entry, struct{}]{Name: c.publish.Name, Patience: bulkTimeout, Datagrams: true}
	c.summary = mesh.Method[summaryRequest, summaryReply]{Name: "records.summary", Patience: 2 * time.Second, Datagrams: true}
	c.difference = mesh.Method[differenceRequest, differenceReply]{Name: "records.difference", Patience: bulkTimeout}
	c.read = mesh.Method[readRequest, readReply]{Name: "records.read", Patience: peerTimeout, Datagrams: true}
	// The owner itself waits up to one peer timeout, for the other owners.
	c.relay = mesh.Method[[]record.Entry, struct{}]{Name: "records.relay", Patience: 2 * peerTimeout, Datagrams: true}
	c.enlist = mesh.Method[enlistRequest, []record.Entry]{Name: "records.enlist", Patience: bulkTimeout, Datagrams: true}
	return c
}

// schemaWith returns the newest schema that both this peer and the partner know. They compare records by its hashes.
func schemaWith(partner mesh.Member) record.Schema {
	switch {
	case partner.Capabilities.Has(capability.AbsenceRecords | capability.SampledRecords):
		return record.SchemaSamples
	case partner.Capabilities.Has(capability.AbsenceRecords):
		return record.SchemaAbsences
	default:
		return record.SchemaFirst
	}
}

// callEach calls other peers concurrently, and returns those for which the call succeeded. This peer always counts as one.
func (s *Store) callEach(peers []string, call func(peer string) error) []string {
	succeeded := make([]string, len(peers))
	var calling sync.WaitGroup
	for i, peer := range peers {
		calling.Go(func() {
			if peer == s.mesh.Name() || call(peer) == nil {
				succeeded[i] = peer
			}
		})
	}
	calling.Wait()
	return slices.DeleteFunc(succeeded, func(peer string) bool { return peer == "" })
}

func responsive(view *mesh.View, names []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !view.Member(name).Responsive() })
}

// batch collects the entries of one message.
type batch struct {
	entries []record.Entry
	bytes   int
}

func (b *batch) add(e record.Entry) (fits bool) {
	if b.bytes >= batchBytes {
		return false
	}
	b.entries = append(b.entries, e)
	b.bytes += len(e.Encode())
	return true
}
