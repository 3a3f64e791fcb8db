package node

import (
	"io/fs"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/runtimes"
)

// Mirroring says who, if anybody, makes the peer its runtime's mirror.
type Mirroring = runtimes.Mirroring

// The kinds of Mirroring.
const (
	NoMirror            = runtimes.NoMirror
	MirrorByThePeer     = runtimes.ByThePeer
	MirrorByTheOperator = runtimes.ByTheOperator
)

// CheckRuntimes says whether the runtimes of the node whose files are under root would pull from the endpoint.
func CheckRuntimes(root fs.FS, endpoint string) []api.Check { return runtimes.Check(root, endpoint) }

// Unregister removes what peers have added to containerd's host configuration, and returns the files that had any.
func Unregister(root, hostsDir string) ([]string, error) { return runtimes.Unregister(root, hostsDir) }

// openRuntime reads the runtime's settings once, so that the peers that one process opens in turn share that state.
func (c *Config) openRuntime() (err error) {
	if c.runtime == nil {
		c.runtime, err = runtimes.New(c.Runtime, c.endpoint, c.Log)
	}
	return err
}

// mirrorTimeout is 0 for a peer that is its runtime's only source.
func (c *Config) mirrorTimeout() time.Duration {
	if !c.runtime.Mirrors() {
		return 0
	}
	return c.MirrorTimeout
}

func (c *Config) problems(peers []api.Peer) []api.Problem {
	if c.Problems == nil {
		return c.runtime.Problems()
	}
	return slices.Concat(c.runtime.Problems(), c.Problems(peers))
}
