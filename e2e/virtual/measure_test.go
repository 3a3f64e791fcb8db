//go:build e2e && !race

package virtual

import (
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
)

// measure is one kind of cost to a peer.
type measure int

const (
	// calls are those that it served, with the requests of the DHT.
	calls measure = iota
	// handshakes are the connections for calls and blobs that it dialled or accepted.
	handshakes
	// connections is the most of those that it had open at once.
	connections
	// The bytes are those that it sent and received.
	callBytes
	blobBytes
	gossipBytes
	measures
)

func (m measure) String() string {
	return [...]string{"calls", "handshakes", "connections", "call bytes", "blob bytes", "gossip bytes"}[m]
}

// cost has a value for each measure.
type cost [measures]int64

const (
	wantedReplicas = 3
	// repairWithin is shorter than the repair delay, which no event should have to wait for.
	repairWithin = time.Minute
	// quietGossip is in bytes a second for each peer. Probes take 500, and a peer with a backlog sends and receives over 100,000.
	quietGossip = 5_000
)

// result is what one event did to a cluster of one size.
type result struct {
	event    string
	size     int
	duration time.Duration
	// busiest has the highest value of any peer for each measure, so they may be those of different peers.
	busiest, mean cost
	// busiestByMethod and totalByMethod are the calls that were served.
	busiestByMethod, totalByMethod map[string]int

	pulls pullOutcome
	// replicas is the fewest that any image had at the end, up to the wanted number.
	replicas int
	// pushedBytes is the size of the images that are new in the event, and upstreamBytes is what upstream sent.
	pushedBytes, upstreamBytes int64
	upstreamRequests           int
}

// counters are a machine's totals at one moment.
type counters struct {
	cost     cost
	byMethod map[string]int
}

func (m *machine) counters() counters {
	bytes := func(stats memnet.Stats) int64 { return stats.BytesSent + stats.BytesReceived }
	now := counters{byMethod: m.calls()}
	for _, count := range now.byMethod {
		now.cost[calls] += int64(count)
	}
	inDatagrams := m.datagramBytes.Load()
	secured := m.host.Stats(callPort, blobPort)
	now.cost[handshakes] = int64(secured.Dialed + secured.Accepted)
	now.cost[callBytes] = bytes(m.host.Stats(callPort)) + inDatagrams
	now.cost[blobBytes] = bytes(m.host.Stats(blobPort))
	now.cost[gossipBytes] = bytes(m.host.Stats(gossipPort)) - inDatagrams
	return now
}

// measure runs an event and counts its costs.
func (c *cluster) measure(e event) result {
	before := map[*machine]counters{}
	for _, m := range c.machines {
		before[m] = m.counters()
		m.host.ResetPeaks()
	}
	pushedBefore := c.pushedBytes
	c.upstream.ResetCounts()
	start := time.Now()

	e.run(c)
	c.pulls.wait()
	time.Sleep(afterEffects)
	c.awaitReplicas(e.replicas)
	c.awaitQuietGossip()

	upstream := c.upstream.Counts()
	r := result{
		event: e.name, size: c.size, duration: time.Since(start), pulls: c.pulls.collect(), replicas: c.fewestReplicas(wantedReplicas),
		upstreamBytes: upstream.BlobBytes, upstreamRequests: upstream.Requests,
		busiestByMethod: map[string]int{}, totalByMethod: map[string]int{},
	}
	r.pushedBytes = c.pushedBytes - pushedBefore
	var total cost
	for _, m := range c.machines {
		after := m.counters()
		after.cost[connections] = int64(m.host.Stats(callPort, blobPort).PeakOpen)
		for kind := range measures {
			spent := after.cost[kind] - before[m].cost[kind]
			r.busiest[kind] = max(r.busiest[kind], spent)
			total[kind] += spent
		}
		for method, count := range after.byMethod {
			served := count - before[m].byMethod[method]
			r.busiestByMethod[method] = max(r.busiestByMethod[method], served)
			r.totalByMethod[method] += served
		}
	}
	for kind := range measures {
		r.mean[kind] = total[kind] / int64(c.size)
	}
	return r
}

// awaitQuietGossip waits until the peers have stopped repeating an event's news, so that those bytes are not counted for the next
// event. All know the news long before, but each sends it on up to 16 times, which takes most of a minute after 1,000 joins.
func (c *cluster) awaitQuietGossip() {
	c.t.Helper()
	running := c.running()
	meanBytes := func() (total int64) {
		for _, m := range running {
			total += m.counters().cost[gossipBytes]
		}
		return total / int64(len(running))
	}
	for start := time.Now(); ; {
		before := meanBytes()
		time.Sleep(time.Second)
		if meanBytes()-before < quietGossip {
			return
		}
		require.Less(c.t, time.Since(start), agreeWithin, "with %d peers, gossip does not become quiet", c.size)
	}
}

// awaitReplicas gives repair until repairWithin to bring every image to that many replicas.
func (c *cluster) awaitReplicas(replicas int) {
	for start := time.Now(); c.fewestReplicas(replicas) < replicas && time.Since(start) < repairWithin; {
		time.Sleep(time.Second)
	}
}
