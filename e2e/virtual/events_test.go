//go:build e2e && !race

package virtual

import (
	"fmt"
	"slices"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

const (
	// services is how many pinned images the cluster has before the first event, and servicePods how many nodes pull each.
	services    = 12
	servicePods = 2

	// agentRepository has the image that every node runs.
	agentRepository = "platform/agent"

	deploys        = 3
	deployInterval = 10 * time.Second
	deployPods     = 10

	// drainTime is how long a node that is taken away in good order is given.
	drainTime = 5 * time.Second
	// An upgrade restarts a tenth of the peers at a time and at most maxSurge, as the chart does. A kubelet needs longer for each step.
	maxSurge        = 50
	upgradeInterval = 2 * time.Second
	// idleConnectionLife is how long a peer may keep a connection for calls that it no longer uses.
	idleConnectionLife = 15 * time.Second
	// afterEffects is how long an event is still counted after its last step.
	afterEffects = 5 * time.Second
)

// event is something that happens to a cluster. Its costs are counted from the start of run until afterEffects after its end, and then until gossip is quiet.
type event struct {
	name string
	run  func(*cluster)
	// replicas is how many of each image must be left.
	replicas int
	// budget is the most that it may cost any peer among budgetSize, which is about twice what it does cost.
	budget cost
	// perNode is all the growth that is permitted beyond log N.
	perNode allowance
}

// These are the costs that must grow with the cluster, in bytes of gossip for each node.
const (
	// memberList is four exchanges of the list, in both directions, at 250 bytes a member.
	memberList = 2_000
	// memberNews is for an event that changes a share of all the members. Every peer sends and receives the news
	// of each change up to 16 times, so for these events gossip is in effect counted for each node that changed.
	memberNews = 8_000
)

// events happen to one cluster in this order. The first cannot be left out.
func events() []event {
	fewChange := allowance{gossipBytes: memberList}
	manyChange := allowance{gossipBytes: memberList + memberNews}
	// A blob's coordinator gets one small message from each node that pulls, and each shard owner about as many.
	allPull := allowance{calls: 1, callBytes: 1_500, gossipBytes: memberList}
	return []event{
		{
			name: "install", run: (*cluster).installWithServices, replicas: wantedReplicas, perNode: manyChange,
			budget: cost{calls: 500, handshakes: 200, connections: 200, callBytes: 1100e3, blobBytes: 3000e3, gossipBytes: 1000e3},
		},
		{
			name: "idle", run: func(*cluster) { time.Sleep(afterEffects) }, replicas: wantedReplicas, perNode: fewChange,
			budget: cost{calls: 25, handshakes: 15, connections: 170, callBytes: 70e3, blobBytes: 1e3, gossipBytes: 100e3},
		},
		{
			name: "rollout", run: (*cluster).rollOut, replicas: wantedReplicas, perNode: allPull,
			budget: cost{calls: 450, handshakes: 240, connections: 260, callBytes: 1200e3, blobBytes: 2000e3, gossipBytes: 100e3},
		},
		{
			name: "deploys", run: (*cluster).deploy, replicas: wantedReplicas, perNode: fewChange,
			budget: cost{calls: 230, handshakes: 120, connections: 140, callBytes: 700e3, blobBytes: 2000e3, gossipBytes: 120e3},
		},
		{
			name: "return", run: (*cluster).reboot, replicas: wantedReplicas, perNode: fewChange,
			budget: cost{calls: 70, handshakes: 50, connections: 130, callBytes: 250e3, blobBytes: 800e3, gossipBytes: 300e3},
		},
		{
			name: "replace", run: (*cluster).replaceAFifth, replicas: wantedReplicas, perNode: manyChange,
			budget: cost{calls: 180, handshakes: 120, connections: 110, callBytes: 650e3, blobBytes: 2000e3, gossipBytes: 1000e3},
		},
		{
			name: "upgrade", run: (*cluster).upgrade, replicas: wantedReplicas, perNode: manyChange,
			budget: cost{calls: 240, handshakes: 180, connections: 110, callBytes: 950e3, blobBytes: 2000e3, gossipBytes: 1200e3},
		},
		{
			name: "zone-loss", run: (*cluster).loseZoneAndUpstream, replicas: 1, perNode: manyChange,
			budget: cost{calls: 300, handshakes: 130, connections: 120, callBytes: 850e3, blobBytes: 3000e3, gossipBytes: 800e3},
		},
		{
			name: "evict", run: (*cluster).evictRollout, replicas: 1, perNode: fewChange,
			budget: cost{calls: 200, handshakes: 100, connections: 110, callBytes: 600e3, blobBytes: 2000e3, gossipBytes: 120e3},
		},
	}
}

// installWithServices starts the mesh, and gives it images that few nodes run and that the events could therefore lose.
func (c *cluster) installWithServices() {
	c.install()
	for service := range services {
		c.deployService(service, servicePods)
		c.pulls.wait()
	}
}

func (c *cluster) deployService(service, pods int) {
	pushed := c.push(fmt.Sprintf("team-%d/app", service))
	c.pin(pushed)
	c.pull(c.sample(c.running(), pods), pushed)
}

// rollOut has every node pull a new image at the same moment. It lasts until
// the connections that it opened are closed, so that they are not counted for the next event.
func (c *cluster) rollOut() {
	c.pull(c.running(), c.push(agentRepository))
	c.pulls.wait()
	time.Sleep(idleConnectionLife)
}

// deploy changes one namespace's pins every deployInterval, and has some nodes pull its new image.
func (c *cluster) deploy() {
	for service := range deploys {
		if service > 0 {
			time.Sleep(deployInterval)
		}
		c.deployService(service, deployPods)
	}
}

// reboot stops one peer until all the others know that it has gone, and starts it again.
func (c *cluster) reboot() {
	rebooted := c.sample(c.running(), 1)
	rebooted[0].release()
	c.awaitAgreement()
	c.start(rebooted)
	c.awaitAgreement()
}

// replaceAFifth replaces a fifth of the nodes with new ones, a zone at a time, while others pull.
// Those of the second zone lose power without notice, and the rest are drained.
func (c *cluster) replaceAFifth() {
	for number, zone := range zones {
		inZone := c.runningIn(zone)
		old := c.sample(inZone, (len(inZone)+2)/5)
		var fresh []*machine
		for range old {
			fresh = append(fresh, c.addMachine(zone))
		}
		c.start(fresh)
		if number == 1 {
			for _, m := range old {
				c.removed.Store(m.cfg.Name, true)
			}
			c.cutPower(old)
			c.keepPulling(c.running(), drainTime)
			continue
		}
		together(old, func(m *machine) { m.peer.SetMachine(false, "the node is being replaced") })
		c.keepPulling(without(c.running(), old), drainTime)
		together(old, (*machine).leave)
	}
	c.awaitAgreement()
}

// upgrade hands every peer over to a new one on the same data, while the nodes that are not in a handover pull.
func (c *cluster) upgrade() {
	all := c.sample(c.running(), c.size)
	for step := range slices.Chunk(all, min((len(all)+9)/10, maxSurge)) {
		together(step, (*machine).release)
		c.start(step)
		c.keepPulling(c.running(), upgradeInterval)
	}
	c.awaitAgreement()
}

// evictRollout evicts the image that every node has. Most of those replicas are unlisted, so no peer knows whom to tell.
func (c *cluster) evictRollout() {
	at := slices.IndexFunc(c.images, func(i *image) bool { return i.repository == agentRepository })
	if at < 0 {
		return // the rollout was not among the chosen events
	}
	evicted := c.images[at]
	c.evict(evicted)
	time.Sleep(afterEffects)
	keeping := slices.DeleteFunc(c.running(), func(m *machine) bool { return !m.stores(evicted) })
	assert.Zero(c.t, len(keeping), "peers that still store an evicted image")
}

// loseZoneAndUpstream takes both away at once. Every image is then pulled on a node that lacks it,
// first before any peer can know of the loss, and again when all do.
func (c *cluster) loseZoneAndUpstream() {
	c.upstream.Fail(testregistry.Down)
	c.cutPower(c.runningIn(zones[2]))
	pullAll := func() {
		for _, i := range c.images {
			c.pullElsewhere(c.running(), i)
		}
	}
	pullAll()
	c.awaitAgreement()
	pullAll()
}

// cutPower stops the peers so that the others get no sign of it, not even a closed connection.
func (c *cluster) cutPower(machines []*machine) {
	var hosts []*memnet.Host
	for _, m := range machines {
		hosts = append(hosts, m.host)
	}
	c.lan.Partition(hosts, nil)
	together(machines, (*machine).release)
}

// keepPulling starts one pull a second for the duration, each of an image that its node lacks, and waits for them.
func (c *cluster) keepPulling(machines []*machine, duration time.Duration) {
	for range duration / time.Second {
		c.pullElsewhere(machines, c.images[c.random.IntN(len(c.images))])
		time.Sleep(time.Second)
	}
	c.pulls.wait()
}

func without(machines, excluded []*machine) []*machine {
	return slices.DeleteFunc(machines, func(m *machine) bool { return slices.Contains(excluded, m) })
}
