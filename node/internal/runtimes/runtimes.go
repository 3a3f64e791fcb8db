// Package runtimes works with the files of a node's container runtime. It has three jobs:
//
//   - hosts_*.go read containerd's hosts.toml files, so that the peer uses the same CAs and mirrors, and
//     register the peer as a mirror in them.
//   - check*.go check whether the settings of containerd and CRI-O let them pull from the peer.
//   - bypass.go detects pulls that bypass the peer although it is a mirror.
//
// Node runs these for one peer, and also opens containerd's content store.
//
// A peer changes files only as containerd's mirror. It adds one marked section to each
// hosts.toml, and removing that section restores the file exactly.
package runtimes

import (
	"context"
)

// Mirroring says who, if anybody, makes the peer the runtime's mirror.
type Mirroring string

// The kinds of Mirroring.
const (
	NoMirror      Mirroring = "off"
	ByThePeer     Mirroring = "containerd"
	ByTheOperator Mirroring = "manual"
)

// Config says where the runtime's files are. The paths are the node's own, and any may be empty.
type Config struct {
	// Root is where this process sees the node's files.
	Root string
	// Hosts is containerd's host configuration, ConfigFile its main settings, and Content its content store.
	Hosts, ConfigFile, Content string
	Mirror                     Mirroring
	// Images, if set, lists the runtime's images, from which the peer detects pulls that bypass it as a mirror.
	Images func(context.Context) ([]Image, error)
}

// Image is an image that the runtime has. The JSON keys are those of a Node's status.
type Image struct {
	Names []string `json:"names"`
	Size  int64    `json:"sizeBytes"`
}
