package node

import "github.com/kuik-mesh/kuik-mesh/internal/network"

// SetNetwork makes the peer reach other peers and registries through host.
func (c *Config) SetNetwork(host network.Network) { c.network = host }
