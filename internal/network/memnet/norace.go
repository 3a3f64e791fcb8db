//go:build !race

package memnet

// Race reports whether the race detector is on, which makes a large test many times slower.
const Race = false
