package sim

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/sim/internal/flow"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

// deathsPerSecond is an estimate. A peer gossips about 700 small messages a second, each
// message is sent 16 times in a large mesh, and a death takes a suspicion and a verdict.
const deathsPerSecond = 20

type zone struct {
	name    string
	in, out *flow.Link
	created int
}

// node is a machine, with its runtime.
type node struct {
	index          int
	name           string
	zone           *zone
	pool           scenario.Pool
	up, down, disk *flow.Link

	running bool
	// refusing is set while the machine is up and its peer is not, so that connections are refused at once.
	refusing bool
	// life is incremented when the node dies, which cancels its timers.
	life      int
	startedAt time.Duration
	// side identifies the node's network partition. The main one is 0.
	side    int
	offline bool
	// seen is the node's state according to gossip, which lags behind the fields above.
	seen gossipState

	layers map[*blob]bool
	pulled map[*image]*version
	pulls  []*pull
}

type gossipState struct {
	live  bool
	side  int
	since time.Duration
}

// sees reports whether other is live in n's member list.
func (n *node) sees(other *node) bool { return other.seen.live && other.seen.side == n.seen.side }

func (n *node) reaches(other *node) bool { return n.running && other.running && n.side == other.side }

func isRunning(n *node) bool { return n.running }

func (w *world) newLink(rate scenario.Rate) *flow.Link {
	return flow.NewLink(float64(rate) * w.scenario.Model.Efficiency)
}

func (w *world) addPool(pool scenario.Pool) (added []*node) {
	z := first(w.zones, func(z *zone) bool { return z.name == pool.Zone })
	if z == nil {
		z = &zone{name: pool.Zone}
		w.zones = append(w.zones, z)
	}
	if z.in == nil {
		z.in, z.out = w.newLink(pool.Uplink), w.newLink(pool.Uplink)
	}
	for i := range pool.Nodes {
		z.created++
		name := scenario.NodeName(z.name, z.created)
		if i < len(pool.Names) {
			name = pool.Names[i]
		}
		for w.byName[name] != nil { // the scenario may have given this name to another node
			name += "+"
		}
		n := w.newNode(name, z, pool)
		n.index = len(w.nodes)
		w.nodes = append(w.nodes, n)
		w.byName[name] = n
		added = append(added, n)
	}
	return added
}

func (w *world) newNode(name string, z *zone, pool scenario.Pool) *node {
	return &node{
		name: name, zone: z, pool: pool, up: w.newLink(pool.Link), down: w.newLink(pool.Link), disk: flow.NewLink(float64(pool.DiskSpeed)),
		running: true, startedAt: w.now(), seen: gossipState{live: true, since: w.now()},
		layers: map[*blob]bool{}, pulled: map[*image]*version{},
	}
}

// after runs do after a delay, unless the node has died by then.
func (w *world) after(n *node, delay time.Duration, do func()) {
	life := n.life
	w.clock.After(delay, func() {
		if n.life == life {
			do()
		}
	})
}

func (w *world) latency(a, b *node) time.Duration {
	switch {
	case a == b:
		return 0
	case a.zone == b.zone:
		return w.scenario.Model.Latency
	default:
		return w.scenario.Model.ZoneLatency
	}
}

// detection returns how long gossip takes to declare a node dead. As in memberlist, that is
// a failed probe and then a suspicion timeout that grows with the logarithm of the mesh size.
func (w *world) detection() time.Duration {
	seconds := 2 + 4*max(1, math.Log10(float64(len(w.nodes))))
	return cmp.Or(w.scenario.Model.Detection, time.Duration(seconds*1000)*time.Millisecond)
}

func (w *world) join(pool scenario.Pool) []*node {
	added := w.addPool(pool)
	for _, n := range added {
		w.cache.started(n, true)
	}
	w.cache.membershipChanged(added)
	return added
}

func (w *world) kill(nodes []*node, processOnly bool) {
	lives := make([]int, len(nodes))
	for i, n := range nodes {
		n.running = false
		n.refusing = processOnly
		n.life++
		lives[i] = n.life
	}
	for _, n := range nodes {
		for _, p := range slices.Clone(n.pulls) {
			p.end(interrupted)
		}
		w.cache.stopped(n)
	}
	w.breakTransfers()
	// Gossip carries only so many deaths a second, in no particular order.
	order := rand.New(rand.NewPCG(w.seed, uint64(w.now()))).Perm(len(nodes))
	delay := w.detection()
	for batch := range slices.Chunk(order, deathsPerSecond) {
		slices.Sort(batch)
		w.clock.After(delay, func() {
			var found []*node
			for _, i := range batch {
				if n := nodes[i]; !n.running && n.life == lives[i] {
					n.seen.live = false
					n.seen.since = w.now()
					found = append(found, n)
				}
			}
			w.cache.membershipChanged(found)
		})
		delay += time.Second
	}
}

func (w *world) revive(nodes []*node, wiped bool) {
	for _, n := range nodes {
		n.running = true
		n.refusing = false
		n.startedAt = w.now()
		n.seen.live = true
		n.seen.since = w.now()
		if wiped {
			clear(n.layers)
			clear(n.pulled)
		}
		w.cache.started(n, wiped)
	}
	w.cache.membershipChanged(nodes)
}

// moveTo puts nodes in a network partition. Gossip takes as long to notice that as to notice a death.
func (w *world) moveTo(side int, nodes []*node, offline bool) {
	for _, n := range nodes {
		n.side = side
		n.offline = offline
	}
	w.cutAt = w.now()
	w.breakTransfers()
	w.clock.After(w.detection(), func() {
		moved := slices.DeleteFunc(slices.Clone(nodes), func(n *node) bool { return n.side != side || n.seen.side == side })
		for _, n := range moved {
			n.seen.side = side
			if n.seen.live {
				n.seen.since = w.now()
			}
		}
		w.cache.membershipChanged(moved)
	})
}
