// Package scenario reads the files that describe a simulated cluster and what
// happens to it. A Scenario that Parse returns is complete and within the limits.
package scenario

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// All as a number of nodes or replicas means every one.
const All = math.MaxInt32

// Rate is bytes a second. Zero is unlimited.
type Rate float64

// Scenario is a cluster, its images and its events.
type Scenario struct {
	Title    string
	Pools    []Pool
	Upstream Upstream
	Peer     Peer
	Model    Model
	Images   []Image
	// Events are in order of time.
	Events []Event
	// Until ends the run. With zero it ends once the mesh has settled.
	Until time.Duration
}

// Pool is nodes of one size in one zone.
type Pool struct {
	Zone, Name string
	Nodes      int
	// Names are those of its first nodes. The others are numbered within their zone.
	Names           []string
	Link, DiskSpeed Rate
	// Disk is the cap on each node's cache, in bytes.
	Disk int64
	// Uplink is shared by all that enters the zone, and again by all that leaves it.
	Uplink Rate
}

// Upstream is the registry.
type Upstream struct {
	Link    Rate
	Latency time.Duration
	Limit   Frequency
}

// Frequency is Count occurrences in each period Per. The zero value means none.
type Frequency struct {
	Count float64
	Per   time.Duration
	// Percent makes Count a share of the nodes.
	Percent bool
}

// Peer is the settings of kuik-peer serve that matter here.
type Peer struct {
	Replicas             int
	RepairDelay, Timeout time.Duration
	BackgroundRate       Rate
	MeteredUpstream      bool
}

// Model is what the simulator assumes of networks and machines.
type Model struct {
	// Latency is one way within a zone, and ZoneLatency between zones.
	Latency, ZoneLatency time.Duration
	// Relay is the time that a peer takes to forward one piece of a blob.
	Relay time.Duration
	// Call is the fixed time that a peer spends on answering one call. For finding a source, the simulator adds a cost for each member.
	Call time.Duration
	// Handshake is the time that each end spends on a new connection between peers.
	Handshake time.Duration
	// Start is what a runtime spends on a pull besides moving bytes.
	Start time.Duration
	// Detection is how long gossip takes to declare a peer dead, and Lookup how long the DHT takes to answer.
	// If zero, the first follows from the size of the mesh, and the second from calls to the blob's owners.
	Detection, Lookup time.Duration
	// Efficiency is the share of a link's rate that carries content.
	Efficiency float64
	// LayersAtOnce is how many layers a runtime asks for at a time.
	LayersAtOnce int
}

// Image is one tag.
type Image struct {
	Name   string
	Layers []Layer
	// Replicas is 0 for the mesh's default.
	Replicas int
	Pinned   bool
	// Cached starts the run with its replicas in place: on Holders, or else where the mesh would put them.
	Cached  bool
	Holders []string
}

// Layer is one blob. Layers with the same Name are the same blob.
type Layer struct {
	Name string
	Size int64
}

// Size is that of all its layers.
func (i Image) Size() (total int64) {
	for _, layer := range i.Layers {
		total += layer.Size
	}
	return total
}

// Repository is an image's name without its tag and digest.
func Repository(name string) string {
	name, _, _ = strings.Cut(name, "@")
	if colon := strings.LastIndex(name, ":"); colon > strings.LastIndex(name, "/") {
		return name[:colon]
	}
	return name
}

// Event is something that happens at a time.
type Event struct {
	At     time.Duration
	Action Action
}

// Action is one of Pull, Push, UpstreamState, Kill, Revive, Join, Partition, Heal and Churn.
type Action interface{ action() }

// Selector picks at random at most Nodes of the nodes that match all its other fields.
type Selector struct {
	Zone, Pool, Node, HoldersOf string
	Nodes                       int
}

// Pull has runtimes that lack the images pull them.
type Pull struct {
	// Images are indexes into the scenario's.
	Images []int
	Selector
	// Over spreads the starts evenly over a time, and Batch bounds the pulls under way.
	Over  time.Duration
	Batch int
	// Again first removes the image from the runtimes.
	Again bool
}

// Push moves tags upstream to a new digest, whose last layer is new.
type Push struct{ Images []int }

// UpstreamState is how the registry behaves from now on.
type UpstreamState string

// The states of upstream.
const (
	Up     UpstreamState = "up"
	Down   UpstreamState = "down"   // it fails at once
	Silent UpstreamState = "silent" // requests time out
)

// Kill stops nodes.
type Kill struct {
	Selector
	// Process stops only the peer and not its machine, so that its connections are reset instead of timing out.
	Process bool
}

// Revive starts dead nodes again.
type Revive struct {
	Selector
	Wiped bool
}

// Join adds nodes.
type Join struct{ Pool }

// Partition cuts nodes off from the others.
type Partition struct {
	Selector
	// Offline also cuts them off from upstream.
	Offline bool
}

// Heal ends every partition.
type Heal struct{}

// Churn kills nodes at random times.
type Churn struct {
	Selector
	Rate Frequency
	// Each is back after Downtime: as a new, empty node, or with Reboot as itself.
	For, Downtime time.Duration
	Reboot        bool
	// Images are pulled by each when it is back.
	Images []int
}

func (Pull) action()          {}
func (Push) action()          {}
func (UpstreamState) action() {}
func (Kill) action()          {}
func (Revive) action()        {}
func (Join) action()          {}
func (Partition) action()     {}
func (Heal) action()          {}
func (Churn) action()         {}

// PerSecond returns the occurrences per second in a cluster of the given size.
func (f Frequency) PerSecond(nodes int) float64 {
	if f.Percent {
		return f.Count / 100 * float64(nodes) / f.Per.Seconds()
	}
	return f.Count / f.Per.Seconds()
}

// Default has the settings of a file that gives none.
func Default() Scenario {
	return Scenario{
		Upstream: Upstream{Link: 1e9 / 8, Latency: 10 * time.Millisecond},
		Peer:     Peer{Replicas: 3, RepairDelay: 2 * time.Minute, Timeout: 400 * time.Millisecond, BackgroundRate: 50 << 20},
		Model: Model{
			Latency: 100 * time.Microsecond, ZoneLatency: 500 * time.Microsecond, Relay: 150 * time.Microsecond,
			Call: 50 * time.Microsecond, Handshake: time.Millisecond, Start: 100 * time.Millisecond, LayersAtOnce: 3,
			Efficiency: 1448.0 / 1514, // TCP's payload in an Ethernet frame
		},
	}
}

func defaultPool() Pool { return Pool{Link: 10e9 / 8, Disk: 100 << 30} }

// Nodes is how many there are at the start.
func (s *Scenario) Nodes() (total int) {
	for _, pool := range s.Pools {
		total += pool.Nodes
	}
	return total
}

// NodeName is the name of a zone's nth node, counting from 1, unless its pool names it.
func NodeName(zone string, n int) string { return zone + "-" + strconv.Itoa(n) }

// WithReplicas is the same scenario with another default number of replicas. Cached images start with that many.
func (s *Scenario) WithReplicas(replicas int) (*Scenario, error) {
	changed := s.unplaced()
	changed.Peer.Replicas = replicas
	return changed, changed.checkLimits()
}

// WithNodes is the same scenario with its pools scaled in proportion, each to at least one node.
func (s *Scenario) WithNodes(nodes int) (*Scenario, error) {
	if nodes < len(s.Pools) {
		return nil, fmt.Errorf("%d nodes are too few for %d entries under zones; give at least one for each", nodes, len(s.Pools))
	}
	changed := s.unplaced()
	left := nodes
	weight := s.Nodes()
	changed.Pools = slices.Clone(s.Pools)
	for i := range changed.Pools {
		pool := &changed.Pools[i]
		later := len(s.Pools) - i - 1
		share := int(math.Round(float64(left) * float64(pool.Nodes) / float64(weight)))
		weight -= pool.Nodes
		pool.Nodes = min(max(share, 1), left-later)
		left -= pool.Nodes
	}
	return changed, changed.checkLimits()
}

func (s *Scenario) unplaced() *Scenario {
	changed := *s
	changed.Images = slices.Clone(s.Images)
	for i := range changed.Images {
		changed.Images[i].Holders = nil
	}
	return &changed
}
