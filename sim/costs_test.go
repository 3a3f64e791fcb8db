package sim_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func rollout(nodes int, model string) string {
	return fmt.Sprintf(`
zones: [{name: a, nodes: %d}]
model: {%s}
images: [{name: app, layers: [1MB]}]
events: [{at: 0s, pull: app}]`, nodes, model)
}

func TestARolloutWaitsForACoordinatorWithALongQueue(t *testing.T) {
	// 1,200 calls are more than a peer serves at a time, and take several timeouts.
	r := run(t, rollout(1200, "call: 1ms"), 1)
	assert.Greater(t, r.Pulls.MaxSeconds, 1.2)
	assert.Equal(t, 1200, r.Pulls.OK)
	assert.Zero(t, r.BusiestCoordinator.LateReports, "a busy coordinator is not taken for dead")
	assert.InEpsilon(t, 1e6, r.UpstreamBytes, 0.05)
}

func TestAPullWaitsForAShardOwnerWhoseDeathIsNotYetKnown(t *testing.T) {
	slowestAt := func(at string) float64 {
		r := run(t, `
zones: [{name: a, nodes: 1}, {name: b, nodes: 4}]
replicas: 5
images: [{name: app, layers: [1MB], cached: true}]
events: [{at: 1s, kill: {zone: a}}, {at: `+at+`, pull: app}]`, 1)
		return r.Pulls.MaxSeconds
	}
	assert.InDelta(t, 0.4, slowestAt("2s")-slowestAt("1m"), 0.05)
}

func TestGossipBringsManyDeathsOneAfterAnother(t *testing.T) {
	replicasBy := func(until string) int {
		return run(t, `
zones: [{name: a, nodes: 400}, {name: b, nodes: 3}]
replicas: 2
model: {detection: 10s}
images: [{name: app, count: 60, layers: [1MB], cached: true}]
events: [{at: 1s, kill: {zone: a}}]
until: `+until, 1).CopiesMade
	}
	assert.Less(t, replicasBy("20s"), 40)
	assert.Equal(t, 60, replicasBy("1m"))
}

func TestARestartOfEveryNodeMakesNoReplicas(t *testing.T) {
	r := run(t, `
zones: [{name: a, nodes: 3}, {name: b, nodes: 3}, {name: c, nodes: 3}]
images: [{name: app, count: 30, layers: [1MB], cached: true}]
events: [{at: 1s, kill: all}, {at: 10m, revive: {zone: a}}, {at: 630s, revive: {zone: b}}, {at: 11m, revive: {zone: c}}]`, 1)
	assert.Zero(t, r.CopiesMade+r.ImagesLost)
}
