// Package surface describes what users can rely on in one version (flags, routes, JSON fields, metrics, schemas),
// and finds what a later version has removed or changed.
package surface

import (
	"fmt"
	"maps"
	"slices"
	"testing"
)

// Surface maps the name of each thing that users can rely on to its state, such as "the default of --replicas" to "3".
// The state of a thing that only has to exist is empty.
type Surface map[string]string

// Breaks returns one message for each thing of the release that current lacks or has changed. Additions are no breaks.
func Breaks(release, current Surface) []string {
	var breaks []string
	for _, name := range slices.Sorted(maps.Keys(release)) {
		state, exists := current[name]
		switch {
		case !exists:
			breaks = append(breaks, name+": removed")
		case state != release[name]:
			breaks = append(breaks, fmt.Sprintf("%s: changed from %q to %q", name, release[name], state))
		}
	}
	return breaks
}

// Check fails the test for each break. An empty release surface fails too, since it would make every comparison pass.
func Check(t testing.TB, release, current Surface) {
	t.Helper()
	if len(release) == 0 {
		t.Error("nothing of the release was observed")
	}
	for _, message := range Breaks(release, current) {
		t.Error(message)
	}
	t.Logf("compared %d things", len(release))
}
