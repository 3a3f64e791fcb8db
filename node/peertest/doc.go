// Package peertest makes the played members of package membertest act as peers: they answer
// a real peer's calls about records, replicas and downloads, and make the calls of a pull and of a pin change.
//
// The code has the build tag e2e, and is no part of the module's API.
package peertest
