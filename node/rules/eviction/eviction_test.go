package eviction

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestANeededBlobIsNeverChosen(t *testing.T) {
	chosen := 0
	for seed := range uint64(3000) {
		r := rand.New(rand.NewPCG(seed, 0))
		replicas := make([]Copy[int], 1+r.IntN(12))
		for i := range replicas {
			replicas[i] = Copy[int]{ID: i, Class: Class(r.IntN(5)), LastUsed: time.Unix(int64(1+r.IntN(10)), 0)}
			for range 1 + r.IntN(4) {
				n := r.IntN(25)
				replicas[i].Blobs = append(replicas[i].Blobs, Blob{fmt.Sprint(n), int64(1 + n)})
			}
		}
		request := Request{
			Bytes: int64(1 + r.IntN(80)), Spare: int64(r.IntN(10)), Partial: r.IntN(2) == 0,
			DisplaceBefore: time.Unix(int64(r.IntN(12)), 0), Reading: func(d string) bool { return d == "3" || d == "17" },
		}
		victims, blobs, ok := Choose(replicas, request)
		chosen += len(blobs)

		var freed int64
		for _, blob := range blobs {
			freed += blob.Size
			require.False(t, request.Reading(blob.Digest), "seed %d", seed)
		}
		require.Equal(t, freed >= request.Bytes, ok, "seed %d", seed)
		require.True(t, ok || request.Partial || len(victims) == 0, "seed %d gave something up in vain", seed)
		for _, c := range replicas {
			if slices.ContainsFunc(victims, func(v Copy[int]) bool { return v.ID == c.ID }) {
				require.True(t, c.Class < Wanted || c.Class == Wanted && c.LastUsed.Before(request.DisplaceBefore), "seed %d", seed)
				continue
			}
			for _, blob := range c.Blobs {
				require.NotContains(t, blobs, blob, "seed %d", seed)
			}
		}
	}
	assert.Greater(t, chosen, 3000, "the cases are too tame to show anything")
}

func TestTheOrderIsByClassAndThenByAge(t *testing.T) {
	var replicas []Copy[string]
	for i, c := range []struct {
		name  string
		class Class
	}{{"pinned", Protected}, {"old", Wanted}, {"new", Wanted}, {"surplus", Surplus}, {"fragment", Fragment}, {"garbage", Garbage}} {
		replicas = append(replicas, Copy[string]{c.name, c.class, time.Unix(int64(i), 0), []Blob{{c.name, 1}}})
	}
	request := Request{Bytes: 4, Spare: 9, DisplaceBefore: time.Unix(99, 0), Reading: func(string) bool { return false }}
	_, blobs, ok := Choose(replicas, request)
	assert.True(t, ok)
	assert.Equal(t, []Blob{{"garbage", 1}, {"fragment", 1}, {"surplus", 1}, {"old", 1}}, blobs)
}
