package netlab

import (
	"errors"
	"fmt"
)

// Filter selects traffic to a host.
type Filter struct {
	// From is nil for all other hosts.
	From *Host
	// Port is a TCP port, or 0 for all traffic.
	Port int
}

// Ignore makes the host send no answer to some traffic, until undo is called. To the sender, a firewall drops it.
func (h *Host) Ignore(filter Filter) (undo func() error, err error) {
	rule := "blackhole"
	if filter.From != nil {
		rule += " to " + filter.From.Address
	}
	if filter.Port != 0 {
		rule += fmt.Sprint(" ipproto tcp sport ", filter.Port)
	}
	return h.addRule(rule)
}

// RemoveRoute makes the host's new connections to another fail at once, and its open ones stall, until undo is called.
func (h *Host) RemoveRoute(to *Host) (undo func() error, err error) {
	return h.addRule("unreachable to " + to.Address)
}

func (h *Host) addRule(rule string) (undo func() error, err error) {
	_, err = h.run("ip rule add %s", rule)
	return func() error {
		_, err := h.run("ip rule delete %s", rule)
		return err
	}, err
}

// Unshape undoes Shape.
func (n *Network) Unshape(h *Host) error {
	const command = "tc qdisc delete dev %s root"
	_, inbound := n.hub.run(command, h.port)
	_, outbound := h.run(command, "eth0")
	return errors.Join(inbound, outbound)
}
