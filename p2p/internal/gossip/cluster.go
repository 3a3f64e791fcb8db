package gossip

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/hashicorp/memberlist"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

var errOtherCluster = errors.New("it belongs to another cluster")

// NotifyMerge refuses a join, in either direction, with a mesh that has peers of another cluster and none of this one.
func (d delegate) NotifyMerge(theirs []*memberlist.Node) error {
	if ours := d.node.meta().Cluster; ours != 0 && onlyOtherClusters(theirs, ours) {
		return errOtherCluster
	}
	d.node.noteJoin(len(theirs))
	return nil
}

func onlyOtherClusters(nodes []*memberlist.Node, ours membership.ClusterID) bool {
	found := false
	for _, node := range nodes {
		theirs := membership.DecodeCluster(node.Meta)
		if theirs == ours {
			return false
		}
		found = found || theirs != 0
	}
	return found
}

// NotifyAlive keeps out the peers of another cluster that come with a routine exchange, in a packet, or through a peer without an id.
func (d delegate) NotifyAlive(other *memberlist.Node) error {
	ours := d.node.meta().Cluster
	if ours == 0 {
		return nil
	}
	if theirs := membership.DecodeCluster(other.Meta); theirs != 0 && theirs != ours {
		return errOtherCluster
	}
	return nil
}

func (n *Node) reportOtherCluster(address netip.AddrPort) {
	const cure = "give peers that belong together the same --cluster-id"
	n.recordConflict(fmt.Errorf("%s: %w; %s", address, errOtherCluster, cure))
	if n.warnings.Allow() {
		n.cfg.Log.Warn("cannot join a peer of another cluster; "+cure, "address", address)
	}
}
