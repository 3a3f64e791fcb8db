package coalesce

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

func TestACoordinatorHoldsABoundedNumberOfCallersAndThenForgetsThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBatches()
		for range maxWaiting + 1 {
			go b.join(t.Context(), joinRequest{})
		}
		synctest.Wait()
		assert.True(t, b.join(t.Context(), joinRequest{}).Full)
		full := false
		for i := range maxBatches {
			full = b.join(t.Context(), joinRequest{CredentialHash: strconv.Itoa(i)}).Full
		}
		assert.True(t, full)

		time.Sleep(batchLifetime)
		synctest.Wait()
		assert.Empty(t, b.byID)
		assert.Empty(t, b.newest)
		assert.Zero(t, b.waiting)
	})
}

func TestBatchesThatOverlapBeginAtGrowingIntervals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBatches()
		var waits []time.Duration
		for range 5 {
			joinedAt := time.Now()
			b.join(t.Context(), joinRequest{})
			waits = append(waits, time.Since(joinedAt)/time.Millisecond)
		}
		assert.Equal(t, []time.Duration{0, 5, 40, 200, 200}, waits)
	})
}

func TestACredentialIsHashedOnlyIfItsCallerIsNotAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBatches()
		assert.Zero(t, b.join(t.Context(), joinRequest{Unhashed: true}))
		assert.Equal(t, joinReply{NeedsHash: true}, b.join(t.Context(), joinRequest{Unhashed: true}))
		time.Sleep(2 * batchLifetime)
		assert.Zero(t, b.join(t.Context(), joinRequest{Unhashed: true}))
	})
}

func TestAnAnswerMustFitTheQuestion(t *testing.T) {
	d := digest.FromString("manifest")
	assert.True(t, (&answer{Digest: d, Size: 1}).validFor("v1"))
	assert.True(t, (&answer{Digest: d, Size: 1}).validFor(d.String()))
	assert.False(t, (&answer{Digest: d, Size: 1}).validFor(digest.FromString("other").String()))
	assert.False(t, (&answer{Digest: "sha256:../x", Size: 1}).validFor("v1"))
	assert.False(t, (&answer{Digest: d, Size: manifest.MaxSize + 1}).validFor("v1"))
}
