// Package membertest plays thousands of members of a mesh to one real peer, for the tests in e2e/scale.
//
// Each played member has a key, an address and a libp2p host of its own, and makes real connections and calls.
// They share one gossip node, and never talk to each other. The code has the build tag e2e, and is no part of the module's API.
package membertest
