package netlab

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
)

// router is the hub's address in a routed network.
const router = "198.18.91.1"

// Network is a set of hosts on one bridge, or around one router.
type Network struct {
	hub    *Host
	hosts  []*Host
	routed bool
}

// New makes a network with no hosts.
func New() (*Network, error) {
	namespace, err := newNamespace()
	if err != nil {
		return nil, fmt.Errorf("making a network namespace, which needs root on Linux: %w", err)
	}
	n := &Network{hub: &Host{namespace: namespace}}
	for _, bridge := range []string{"main", "island"} {
		if _, err := n.hub.run("ip link add name %s up type bridge", bridge); err != nil {
			n.Close()
			return nil, err
		}
	}
	return n, nil
}

// NewRouted makes a network in which each host's only neighbour is a router. It cannot be split, and has no zones or routed subnets.
// All namespaces share the kernel's neighbour table, whose usual limit of 1,024 entries is too few for 33 hosts on a bridge.
func NewRouted() (*Network, error) {
	n, err := New()
	if err != nil {
		return nil, err
	}
	n.routed = true
	err = n.hub.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0) })
	if err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// Close lets go of the namespaces. Each ends with the last program in it.
func (n *Network) Close() {
	for _, h := range append(n.hosts, n.hub) {
		h.namespace.Close()
	}
}

// Add makes a host whose link carries mbit Mbit/s each way, or as much as the machine can for 0.
func (n *Network) Add(mbit int) (*Host, error) {
	number := len(n.hosts) + 1
	if number > 254 {
		return nil, errors.New("the network is full")
	}
	namespace, err := newNamespace()
	if err != nil {
		return nil, err
	}
	// 198.18.0.0/15 is reserved for benchmarks.
	h := &Host{Address: fmt.Sprintf("198.18.90.%d", number), namespace: namespace, port: fmt.Sprintf("h%d", number)}
	n.hosts = append(n.hosts, h)
	type step struct {
		on      *Host
		command string
	}
	steps := []step{
		{n.hub, fmt.Sprintf("ip link add name %s up type veth peer name eth0 netns /proc/%d/fd/%d", h.port, os.Getpid(), namespace.Fd())},
		{h, "ip link set dev lo up"},
		{h, "ip link set dev eth0 up"},
	}
	if n.routed {
		steps = append(steps,
			step{n.hub, fmt.Sprintf("ip address add %s peer %s dev %s", router, h.Address, h.port)},
			step{h, fmt.Sprintf("ip address add %s peer %s dev eth0", h.Address, router)},
			step{h, "ip route add 198.18.90.0/24 via " + router},
		)
	} else {
		steps = append(steps,
			step{n.hub, "ip link set dev " + h.port + " master main"},
			step{h, "ip address add " + h.Address + "/24 dev eth0"},
		)
	}
	for _, step := range steps {
		if _, err := step.on.run("%s", step.command); err != nil {
			return nil, err
		}
	}
	// Every kernel has Reno. The machine's default may be BBR, whose pacing timers cost more CPU than the programs under test.
	if err := h.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/tcp_congestion_control", []byte("reno"), 0) }); err != nil {
		return nil, err
	}
	if mbit == 0 {
		return h, nil
	}
	return h, n.Shape(h, mbit)
}

// AddMany makes count equal hosts.
func (n *Network) AddMany(count, mbit int) (hosts []*Host, err error) {
	hosts = make([]*Host, count)
	for i := range hosts {
		hosts[i], err = n.Add(mbit)
		if err != nil {
			return nil, err
		}
	}
	return hosts, nil
}

// Route makes every address of a subnet belong to one host. The others reach them all
// through that host's own address, so their neighbour tables do not grow.
func (n *Network) Route(subnet netip.Prefix, owner *Host) error {
	for _, h := range n.hosts {
		route := fmt.Sprintf("%s via %s", subnet, owner.Address)
		if h == owner {
			route = fmt.Sprintf("local %s dev lo", subnet)
		}
		if _, err := h.run("ip route add %s", route); err != nil {
			return err
		}
	}
	return nil
}

// Shape limits a host's link to mbit Mbit/s each way.
func (n *Network) Shape(h *Host, mbit int) error {
	const command = "tc qdisc replace dev %s root tbf rate %dmbit burst 256k latency 20ms"
	_, inbound := n.hub.run(command, h.port, mbit)
	_, outbound := h.run(command, "eth0", mbit)
	return errors.Join(inbound, outbound)
}

// Split silently cuts hosts off from the rest. All split hosts still reach each other.
func (n *Network) Split(hosts ...*Host) error { return n.attach("island", hosts) }

// Heal undoes Split.
func (n *Network) Heal(hosts ...*Host) error { return n.attach("main", hosts) }

func (n *Network) attach(bridge string, hosts []*Host) error {
	for _, h := range hosts {
		if _, err := n.hub.run("ip link set dev %s master %s", h.port, bridge); err != nil {
			return err
		}
	}
	return nil
}

// Traffic counts the bytes that have crossed a host's link, with all headers.
type Traffic struct{ Sent, Received int64 }

// Traffic reads the counters of the host's link.
func (h *Host) Traffic() (Traffic, error) { return h.traffic("eth0") }

// Zone moves hosts behind a bridge of their own, and returns a reader of the link that leads to it.
func (n *Network) Zone(name string, hosts ...*Host) (func() (Traffic, error), error) {
	for _, command := range []string{
		"ip link add name zone-%s up type bridge",
		"ip link add name to-%[1]s master main up type veth peer name in-%[1]s",
		"ip link set dev in-%[1]s master zone-%[1]s up",
	} {
		if _, err := n.hub.run(command, name); err != nil {
			return nil, err
		}
	}
	return func() (Traffic, error) { return n.hub.traffic("in-" + name) }, n.attach("zone-"+name, hosts)
}

func (h *Host) traffic(device string) (Traffic, error) {
	output, err := h.run("ip -json -statistics link show dev %s", device)
	if err != nil {
		return Traffic{}, err
	}
	var links [1]struct {
		Stats64 struct{ Rx, Tx struct{ Bytes int64 } }
	}
	err = json.Unmarshal(output, &links)
	return Traffic{Sent: links[0].Stats64.Tx.Bytes, Received: links[0].Stats64.Rx.Bytes}, err
}
