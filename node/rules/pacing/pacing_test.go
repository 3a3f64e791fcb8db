package pacing

import "testing"

func TestBackgroundTrafficYieldsToPullsButNeverStops(t *testing.T) {
	for _, tc := range []struct {
		name        string
		limit, want int64
	}{
		{"a high limit is cut to a 32nd", 64 << 20, 2 << 20},
		{"64 KiB/s are always left", 1 << 20, 64 << 10},
		{"a limit below that is not raised", 1000, 1000},
		{"no limit stays no limit", 0, 0},
	} {
		if got := Yielded(tc.limit); got != tc.want {
			t.Errorf("%s: Yielded(%d) = %d, want %d", tc.name, tc.limit, got, tc.want)
		}
	}
}
