package tags

import (
	"fmt"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
)

func TestASlowAnswerOrASkewedClockCannotMoveATagBack(t *testing.T) {
	now := time.Unix(1e9, 0)
	old, _ := Observe(Move{}, Move{}, "old", now, "a")
	newer, _ := Observe(old, old, "new", now.Add(-time.Hour), "behind")
	assert.Equal(t, []Move{newer, old}, Merge([]Move{old}, []Move{newer}))

	_, askAgain := Observe(old, newer, "in between", now, "slow")
	assert.True(t, askAgain)
	same, askAgain := Observe(old, newer, "new", now, "late")
	assert.False(t, askAgain)
	assert.Equal(t, newer, same)
}

func TestAHistoryKeepsTheNewestMoveOfItsNewestDigests(t *testing.T) {
	var history []Move
	for version := range uint64(100) {
		history = Merge(history, []Move{{Version: version, Digest: digest.Digest(fmt.Sprint(version % 20))}})
	}
	assert.Len(t, history, maxHistory)
	for i, move := range history {
		assert.EqualValues(t, 99-i, move.Version)
	}
}

func TestTheStandInIsTheNewestCompleteImageElseTheNewestPartialOne(t *testing.T) {
	for want, images := range [][]Presence{
		{Whole, Whole}, {Partial, Whole, Whole}, {Absent, Absent, Partial, Partial},
	} {
		chosen, presence := StandIn([]int{0, 1, 2, 3}[:len(images)], func(i int) Presence { return images[i] })
		assert.Equal(t, want, chosen)
		assert.Equal(t, images[want], presence)
	}
	_, presence := StandIn([]int{0}, func(int) Presence { return Absent })
	assert.Equal(t, Absent, presence)
}
