//go:build e2e

package virtual

import (
	"fmt"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

const (
	// services is how many pinned images the cluster has before the first event, and servicePods how many nodes pull each.
	services    = 12
	servicePods = 2

	deploys        = 3
	deployInterval = 10 * time.Second
	deployPods     = 10

	// drainTime is how long a node that is taken away in good order is given.
	drainTime = 5 * time.Second
	// upgradeSteps and upgradeInterval restart a tenth of the peers at a time.
	upgradeSteps    = 10
	upgradeInterval = 2 * time.Second
	// afterEffects is how long an event is still counted after its last step.
	afterEffects = 5 * time.Second
)

// event is something that happens to a cluster. Its costs are counted from the start of run until afterEffects after its end.
type event struct {
	name string
	run  func(*cluster)
	// replicas is how many of each image must be left.
	replicas int
}

// events happen to one cluster in this order.
func events() []event {
	return []event{
		{name: "idle", run: func(*cluster) { time.Sleep(afterEffects) }, replicas: wantedReplicas},
		{name: "rollout", run: (*cluster).rollOut, replicas: wantedReplicas},
		{name: "deploys", run: (*cluster).deploy, replicas: wantedReplicas},
		{name: "return", run: (*cluster).reboot, replicas: wantedReplicas},
		{name: "replace", run: (*cluster).replaceAFifth, replicas: wantedReplicas},
		{name: "upgrade", run: (*cluster).upgrade, replicas: wantedReplicas},
		{name: "zone-loss", run: (*cluster).loseZoneAndUpstream, replicas: 1},
	}
}

// setUp comes before the events.
func setUp() event {
	return event{name: "install", run: (*cluster).installWithServices, replicas: wantedReplicas}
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

// rollOut has every node pull a new image at the same moment.
func (c *cluster) rollOut() {
	c.pull(c.running(), c.push("platform/agent"))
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
	for step := range slices.Chunk(all, (len(all)+upgradeSteps-1)/upgradeSteps) {
		together(step, (*machine).release)
		c.start(step)
		c.keepPulling(c.running(), upgradeInterval)
	}
	c.awaitAgreement()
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
