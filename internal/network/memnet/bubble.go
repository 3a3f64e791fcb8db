package memnet

import (
	"runtime"
	"testing"
	"testing/synctest"
)

// Bubble is synctest.Test for a test with many timers. Do not call it from a parallel test.
//
// Under the race detector it limits the process to one thread meanwhile. Go 1.26 gives all timers of
// a bubble one race context, and the detector crashes when two threads run timers at the same moment.
func Bubble(t *testing.T, test func(*testing.T)) {
	t.Helper()
	if Race {
		previous := runtime.GOMAXPROCS(1)
		defer runtime.GOMAXPROCS(previous)
	}
	synctest.Test(t, test)
}
