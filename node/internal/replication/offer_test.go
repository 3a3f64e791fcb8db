package replication

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
)

func TestAnOfferNamesTheFirstSendersAndItsRecipientHoweverManyHoldTheImage(t *testing.T) {
	state := replica.State{Image: &record.Image{}}
	for i := range 200 {
		name := fmt.Sprintf("n%03d", i)
		state.Image.Replicas = append(state.Image.Replicas, record.ReplicaStatus{Peer: name, Present: true})
		if i > 0 {
			state.Plan.Senders = append([]string{name}, state.Plan.Senders...)
		}
	}
	offered := offeredRecord(state, "n000")
	assert.Len(t, offered.Replicas, maxOfferedStatuses+1)
	for _, name := range append(state.Plan.Senders[:maxOfferedStatuses], "n000") {
		assert.True(t, offered.Lists(name), name)
	}
	assert.Len(t, offeredRecord(state, "unlisted").Replicas, maxOfferedStatuses)
	assert.Len(t, state.Image.Replicas, 200, "the record itself was changed")
}
