package gossip

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

// delegate passes memberlist's events to the member list. memberlist calls it with locks held, so it must never wait.
type delegate struct{ node *Node }

func (d delegate) NodeMeta(int) []byte    { return d.node.meta().Encode() }
func (d delegate) LocalState(bool) []byte { return d.node.cfg.Members.LocalState() }

func (d delegate) MergeRemoteState(data []byte, joining bool) {
	d.node.dropJoinBacklog()
	if err := d.node.cfg.Members.MergeState(data, joining); err != nil {
		d.node.cfg.Log.Debug("cannot read a peer's gossip state", "error", err)
	}
}

func (d delegate) NotifyJoin(other *memberlist.Node) {
	if other.Name != d.node.cfg.Name {
		d.node.logChange("peer joined", other)
	}
	d.NotifyUpdate(other)
}

func (d delegate) NotifyUpdate(other *memberlist.Node) {
	cfg := d.node.cfg
	if other.Name == cfg.Name {
		return
	}
	d.node.deaths.refute(other.Name)
	address := addressOf(other)
	meta, err := membership.DecodeMeta(other.Meta, d.node.meta().Versions())
	if err == nil {
		cfg.Members.SetAlive(other.Name, address, meta)
		return
	}
	isNew := cfg.Members.SetIncompatible(other.Name, address, meta)
	if isNew {
		cfg.Log.Warn("cannot work with a peer; run the same release everywhere", "peer", other.Name, "error", err)
	}
}

func (d delegate) NotifyLeave(other *memberlist.Node) {
	if other.Name != d.node.cfg.Name {
		d.node.logChange("peer gone", other)
		d.node.deaths.declare(other.Name, time.Now())
	}
}

func addressOf(node *memberlist.Node) netip.AddrPort {
	ip, _ := netip.AddrFromSlice(node.Addr)
	return netip.AddrPortFrom(ip.Unmap(), node.Port)
}

// logChange logs a flood of changes only for debugging, or each start of a peer would write a line for every member.
func (n *Node) logChange(what string, other *memberlist.Node) {
	write := n.cfg.Log.Debug
	if n.changeLines.Allow() {
		write = n.cfg.Log.Info
	}
	write(what, "peer", other.Name, "address", other.Address())
}

func (d delegate) NotifyConflict(existing, other *memberlist.Node) {
	err := fmt.Errorf("two peers are named %q, at %s and %s; give each its own --name", existing.Name, existing.Address(), other.Address())
	d.node.recordConflict(err)
}

// logWriter receives memberlist's log, which is the only place where it reports incoming gossip with another secret.
type logWriter struct{ node *Node }

func (w logWriter) Write(line []byte) (int, error) {
	text := strings.TrimSpace(string(line))
	if _, from, found := strings.Cut(text, "from="); found && undecryptable(text) {
		w.node.ReportOtherSecret(from)
	} else {
		w.node.cfg.Log.Debug("gossip", "detail", text)
	}
	return len(line), nil
}

// undecryptable matches the text of a message, because memberlist has no error value for this.
func undecryptable(message string) bool {
	return strings.Contains(strings.ToLower(message), "no installed keys could decrypt")
}
