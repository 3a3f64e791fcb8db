// Package fleet tests a hub and its members, and the controller of one large cluster. Each cluster is a real API server
// with etcd, the chart's objects, and controller and peer processes on loopback.
// There are no kubelets: the test starts what the chart's workloads would.
package fleet
