// Package scale measures real kuik-peer processes in a large mesh: one process among thousands of played members,
// and a mesh of processes in network namespaces. It also checks how the chart sizes them. It needs root on Linux.
//
// By default the tests are small, and assert nothing about time or CPU. These variables change that:
//
//	KUIK_SCALE=full       5,000 members and 200 processes, with all limits asserted; needs a quiet machine
//	KUIK_SCALE_MEMBERS    the size of the mesh in TestScaleOneAmongMany
//	KUIK_SCALE_RATE       how many of those members start to pull in each second of a rollout
//	KUIK_SCALE_BURST      the same for a burst
//	KUIK_SCALE_PROCESSES  the size of the mesh in TestScaleProcesses
//	KUIK_SCALE_AT_ONCE    how many of those processes pull at a time
//	KUIK_SCALE_IDLE       for how many seconds idle peers are measured
//	E2E_PEER              another build of kuik-peer to measure
package scale
