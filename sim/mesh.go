package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/node/rules/breaker"
	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/clock"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/flow"
)

// suspectFor is how long a peer that is reachable again stays suspect, which is until the next ping.
const suspectFor = time.Second

// mesh is the cache that models kuik-mesh, using the peers' rule packages.
type mesh struct {
	world *world
	// peers has one for each of the world's nodes.
	peers []*peer
	// views caches the member list of each partition. A change of membership clears it, and increments epoch.
	views map[int]*view
	epoch int
	// lastJoin is when a node last started for the first time.
	lastJoin time.Duration

	// records are in the order that their images came into the mesh.
	records  []*record
	recordOf map[*version]*record
	// recordsIn has the records of each repository.
	recordsIn map[string][]*record
	// stored lists the peers that have each blob.
	stored map[*blob][]*peer

	replicasMade, evictions int
	streamed                int // layers that were passed through without being stored
	lateCalls               int
	// rewinds counts the times that a tag moved back to an older digest, which must never happen.
	rewinds int
}

// peer is the state of one node's peer.
type peer struct {
	*node
	// What is on disk.
	blobs    map[*blob]bool
	used     int64
	replicas []*replica
	// committed is the size of its wanted replicas. It is out of date while recount is set.
	committed int64
	recount   bool

	load load
	process
}

// process is the state that a peer loses when it stops.
type process struct {
	breaker   *breaker.Breaker
	suspects  []suspect
	scheduler *schedule.Peer
	downloads []*download
	reading   map[*blob]int
	uploads   int
	trees     map[*blob]*hostedTree
	endpoint

	// foreground counts its transfers that a runtime waits for.
	// The repair of a last replica counts as one.
	foreground int
	// All background transfers share the caps. Those that yield also share the yielding links.
	capUp, capDown, yieldUp, yieldDown *flow.Link
	jobs                               []*job
	working                            int
	spaceCheck                         clock.Alarm
}

type suspect struct {
	*peer
	since time.Duration
}

// view is the member list as one partition sees it.
type view struct {
	live  []*peer
	names []string
	// ranked has the first few peers for each key.
	ranked map[string][]string
}

func newMesh(w *world) *mesh {
	m := &mesh{
		world: w, views: map[int]*view{}, recordOf: map[*version]*record{}, recordsIn: map[string][]*record{}, stored: map[*blob][]*peer{},
	}
	w.cache = m
	w.script.holds = func(n *node, i *image) bool {
		return slices.ContainsFunc(m.peers[n.index].replicas, func(r *replica) bool { return r.complete && r.image == i })
	}
	return m
}

func (m *mesh) named(name string) *peer { return m.peers[m.world.byName[name].index] }

func (m *mesh) viewOf(side int) *view {
	v := m.views[side]
	if v == nil {
		v = &view{ranked: map[string][]string{}}
		for _, p := range m.peers {
			if p.seen.live && p.seen.side == side {
				v.live = append(v.live, p)
				v.names = append(v.names, p.name)
			}
		}
		m.views[side] = v
	}
	return v
}

func (m *mesh) started(n *node, wiped bool) {
	if n.index == len(m.peers) {
		m.peers = append(m.peers, &peer{node: n, blobs: map[*blob]bool{}})
		m.lastJoin = m.world.now()
	}
	p := m.peers[n.index]
	flags := m.world.scenario.Peer
	rate := float64(flags.BackgroundRate)
	p.process = process{
		breaker: breaker.New(), reading: map[*blob]int{}, trees: map[*blob]*hostedTree{},
		scheduler: &schedule.Peer{PeerTimeout: flags.Timeout, UpstreamConnections: upstreamConnections, MeteredUpstream: flags.MeteredUpstream},
		capUp:     flow.NewLink(rate), capDown: flow.NewLink(rate), yieldUp: flow.NewLink(rate), yieldDown: flow.NewLink(rate),
	}
	for _, r := range p.replicas {
		r.complete = r.complete && !wiped
		if r.complete {
			m.countReplica(r, +1)
		}
	}
	if wiped {
		m.release(p, slices.Clone(p.replicas))
	}
}

func (m *mesh) stopped(n *node) {
	p := m.peers[n.index]
	for _, d := range slices.Clone(p.downloads) {
		d.discard()
	}
	for _, r := range p.replicas {
		r.inUse = 0
		r.promisedUntil = 0
		r.job = nil
		r.failure = unfinished
		if r.complete {
			m.countReplica(r, -1)
		}
	}
}

func (m *mesh) membershipChanged(nodes []*node) {
	if len(nodes) == 0 {
		return
	}
	clear(m.views)
	m.epoch++
	m.reviewTouched(nodes)
}

func (m *mesh) suspect(p, other *peer) {
	if !m.suspects(p, other) {
		p.suspects = append(p.suspects, suspect{other, m.world.now()})
	}
}

// suspectsOf lists the peers that are live according to gossip, but have not responded to p.
func (m *mesh) suspectsOf(p *peer) []suspect {
	p.suspects = slices.DeleteFunc(p.suspects, func(s suspect) bool {
		return !p.sees(s.node) || p.reaches(s.node) && m.world.now() > s.since+suspectFor
	})
	return p.suspects
}

func (m *mesh) suspects(p, other *peer) bool {
	return slices.ContainsFunc(m.suspectsOf(p), func(s suspect) bool { return s.peer == other })
}

// noteForeground counts a peer's foreground transfers, and slows its background traffic while there are any.
func (m *mesh) noteForeground(p *peer, change int) {
	rate := int64(m.world.scenario.Peer.BackgroundRate)
	p.foreground += change
	if p.foreground > 0 {
		rate = pacing.Yielded(rate)
	}
	p.yieldUp.Rate = float64(rate)
	p.yieldDown.Rate = float64(rate)
}
