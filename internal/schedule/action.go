package schedule

import "github.com/kuik-mesh/kuik-mesh/p2p/wave"

// Upstream stands in place of a peer's name for the registry.
const Upstream = ""

// ID ties an event to the action that it results from. Events about cancelled actions are ignored.
type ID int

// Action is one of the types in this file.
type Action interface{ isAction() }

// Open starts a transfer. It results in Opened, then in Received as bytes arrive, and always in Ended.
type Open struct {
	ID     ID
	Source string
	Range  Range
	// Bounded means that the request names the range's end. Otherwise it asks for the rest of the blob.
	Bounded bool
	// Extra marks a transfer that the download can do without, so that its source should not retry it.
	Extra      bool
	Background bool
	Ticket     wave.Ticket
}

// Cancel ends the transfer, report, question or search with this ID.
type Cancel struct{ ID ID }

// Report sends a report to the coordinator, and results in Advised. The caller adds
// what it knows of the mesh: this peer's name and zone, holders, and suspect peers.
type Report struct {
	ID     ID
	Report wave.Report
}

// Ask asks a peer for its Progress, and results in Answered.
type Ask struct {
	ID   ID
	Peer string
}

// Search looks for complete copies in the entire mesh, and results in Found.
type Search struct{ ID ID }

// Place records the download's position in its tree. Children for which wave.MayServe is now false must be disconnected.
type Place struct {
	Ticket     wave.Ticket
	HoldsLease bool
}

// Fail ends the download, which has no source left.
type Fail struct{ Err error }

func (Open) isAction()   {}
func (Cancel) isAction() {}
func (Report) isAction() {}
func (Ask) isAction()    {}
func (Search) isAction() {}
func (Place) isAction()  {}
func (Fail) isAction()   {}
