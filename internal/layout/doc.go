// Package layout has the tests that keep the repository's directories apart: who
// may import whom, and which packages must stay free of I/O.
package layout
