package record

import (
	"testing"

	"github.com/fxamacker/cbor/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func withStatuses(statuses ...ReplicaStatus) *Image {
	return &Image{Root: Item{Digest: d("root"), MediaType: manifestType}, Replicas: statuses}
}

func TestATrimKeepsDroppedStatusesOutAndLetsNewOnesIn(t *testing.T) {
	kept := ReplicaStatus{Peer: "a", Updated: 1, Present: true}
	own := ReplicaStatus{Peer: "b", Updated: 2, Present: true}
	gone := ReplicaStatus{Peer: "c", Updated: 3, Present: true}
	before := withStatuses(kept, own, gone)
	update := withStatuses()
	update.Trim = before.TrimTo([]string{"a"})

	trimmed := before.Merge(update).Trimmed("b").Merge(before).Trimmed("b")
	assert.Equal(t, []ReplicaStatus{kept}, trimmed.Replicas)
	assert.Equal(t, own, trimmed.Replica("b"))
	assert.Equal(t, []ReplicaStatus{kept, own}, trimmed.Statuses())

	returned := ReplicaStatus{Peer: "c", Updated: trimmed.OldestStatus(), Present: true}
	assert.Equal(t, []ReplicaStatus{kept, returned}, trimmed.Merge(withStatuses(returned)).Trimmed("b").Replicas)
}

func TestAnUnlistedStatusIsStoredButNeitherSentNorHashed(t *testing.T) {
	listed := ReplicaStatus{Peer: "b", Updated: 1, Present: true}
	own := ReplicaStatus{Peer: "a", Updated: 2, Present: true, Platforms: "linux/amd64"}
	shared := Entry{Repo: "r", Image: withStatuses(listed)}
	local := Entry{Repo: "r", Image: shared.Image.WithUnlisted(own)}
	assert.Equal(t, shared.Encode(), local.Encode())
	assert.Equal(t, shared.Hashes(), local.Hashes())

	reopened, err := Decode(local.EncodeForDisk())
	require.NoError(t, err)
	assert.Equal(t, local, reopened)

	// The first release decodes a plain Entry, and must find its replica there after a rollback.
	var rolledBack Entry
	require.NoError(t, cbor.Unmarshal(local.EncodeForDisk(), &rolledBack))
	assert.Equal(t, []ReplicaStatus{own, listed}, rolledBack.Image.Replicas)
}
