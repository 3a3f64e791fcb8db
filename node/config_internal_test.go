package node

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPinnedImagesGetAReserveOnlyWhereTheEvictionThresholdIsKnown(t *testing.T) {
	const disk = 1000
	for name, tc := range map[string]struct {
		minFree Size
		pinned  *Size
		want    int64
	}{
		"the defaults":            {DefaultConfig().MinFree, nil, 15},
		"a changed --min-free":    {Size{Percent: 25}, nil, 0},
		"both given":              {Size{Percent: 25}, &Size{Bytes: 210}, 40},
		"more than the other one": {Size{Percent: 10}, &Size{Percent: 20}, 0},
	} {
		cfg := Config{MinFree: tc.minFree, MinFreePinned: tc.pinned}
		assert.InDelta(t, tc.want, cfg.pinnedReserve(disk), 1, name)
	}
}
