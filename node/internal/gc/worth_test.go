package gc

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
)

func TestAnUnlistedReplicaIsSurplusOnlyWhileEnoughAreListed(t *testing.T) {
	own := record.ReplicaStatus{Peer: "self", Present: true, Platforms: "linux/amd64"}
	classWith := func(listed int) eviction.Class {
		image := (&record.Image{}).WithUnlisted(own)
		return worthOf(replica.State{Image: image, Own: own, OwnCounts: true, Plan: placement.Plan{Copies: listed, Goal: 3}}).Class()
	}
	assert.Equal(t, eviction.Surplus, classWith(3))
	assert.Equal(t, eviction.Wanted, classWith(2))
}
