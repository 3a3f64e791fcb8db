// Package virtual runs up to 1,000 whole peers in one process, in the fake time of testing/synctest and on
// the in-memory network. It takes them through the routine events of a large cluster, and counts what each event
// costs the busiest peer. "make e2e" has a run of 100 peers, and "make scale" the runs of 250, 500 and 1,000.
//
// CPU takes no fake time, so these tests say nothing of speed or memory. They are too slow for the race detector.
//
//	KUIK_SCALE=full           250, 500 and 1,000 peers
//	KUIK_SCALE_PEERS=50,100   other sizes
//	KUIK_SCALE_EVENTS=REGEXP  only the events whose names match
//	KUIK_SCALE_LOG=LEVEL      print the peers' logs from that level up, such as warn or debug
package virtual
