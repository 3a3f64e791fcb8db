package eviction

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestClasses(t *testing.T) {
	for name, tc := range map[string]struct {
		Worth
		want Class
	}{
		"an expired image goes first, even its last replica": {Worth{Unwanted: true, Complete: true, Kept: true, Copies: 1}, Garbage},
		"an incomplete replica beside complete ones":         {Worth{Copies: 3}, Fragment},
		"an incomplete replica that is all there is":         {Worth{}, Wanted},
		"a pin does not protect a surplus replica":           {Worth{Pinned: true, Complete: true, Copies: 4}, Surplus},
		"a wanted replica":                {Worth{Complete: true, Kept: true, Copies: 3}, Wanted},
		"a pinned image's wanted replica": {Worth{Pinned: true, Complete: true, Kept: true, Copies: 3}, Protected},
	} {
		assert.Equal(t, tc.want, tc.Class(), name)
	}
}

func TestASurplusReplicaNeedsEveryWantedOneConfirmed(t *testing.T) {
	assert.False(t, Worth{Goal: 3}.Vouched(2))
	assert.True(t, Worth{Goal: 3}.Vouched(3))
	assert.False(t, Worth{Goal: 3, Kept: true}.Vouched(0))
	assert.True(t, Worth{Goal: 3, Kept: true}.Vouched(1))
}

func TestOnlyAnUnderReplicatedImageWithNowhereElseToGoDisplacesOlderOnes(t *testing.T) {
	used, now := time.Unix(1, 0), time.Unix(2, 0)
	yes, no := func() bool { return true }, func() bool { return false }
	short := Worth{LastUsed: used, Copies: 1, Goal: 3}
	assert.Equal(t, used, short.DisplaceBefore(now, false, no))
	assert.Zero(t, short.DisplaceBefore(now, false, yes))
	assert.Equal(t, used, short.DisplaceBefore(now, true, nil))
	assert.Zero(t, Worth{LastUsed: used, Copies: 3, Goal: 3}.DisplaceBefore(now, false, no))
	assert.True(t, Worth{Pinned: true, Goal: 3}.DisplaceBefore(now, false, no).After(now))
}

func TestAPeerPastNinetyPercentShedsItsOldestReplicasDownToEighty(t *testing.T) {
	const limit Limit = 1000
	assert.EqualValues(t, 100, limit.Room(700))
	assert.Zero(t, limit.Room(850))
	assert.Zero(t, limit.Excess(900))
	replicaOf := func(used int64) Copy[int64] {
		return Copy[int64]{ID: used, LastUsed: time.Unix(used, 0), Blobs: []Blob{{Size: 100}}}
	}
	assert.Equal(t, []int64{1, 2}, Shed([]Copy[int64]{replicaOf(3), replicaOf(1), replicaOf(2)}, limit.Excess(950)))
}

func TestAPeerPastNinetyPercentReclaimsDownToEightyFive(t *testing.T) {
	const limit Limit = 1000
	assert.Zero(t, limit.Reclaim(900))
	assert.EqualValues(t, 51, limit.Reclaim(901))
}
