package memnet

import "slices"

// Rule blocks traffic in one direction, as a firewall without connection tracking does. A stream needs both
// directions, so a rule without a Port stops all streams between the hosts, and packets in one direction only.
// Traffic from a host to itself is never blocked.
type Rule struct {
	// From and To match every host if they are empty.
	From, To []*Host
	// Protocol is "tcp", "udp", or empty for both.
	Protocol string
	// Port is the destination port, or 0 for all.
	Port uint16
	// Refuse makes a dial from From fail with ECONNREFUSED. Without it, the dial gets no response.
	Refuse bool
}

// Block applies rules until heal is called.
func (n *Network) Block(rules ...Rule) (heal func()) {
	var added []*filter
	for _, rule := range rules {
		added = append(added, &filter{rule: rule, from: setOf(rule.From), to: setOf(rule.To)})
	}
	n.changeFirewall(func(filters []*filter) []*filter { return append(filters, added...) })
	return func() {
		n.changeFirewall(func(filters []*filter) []*filter {
			return slices.DeleteFunc(filters, func(f *filter) bool { return slices.Contains(added, f) })
		})
	}
}

// Partition drops all traffic between two groups of hosts.
func (n *Network) Partition(one, other []*Host) (heal func()) {
	return n.Block(Rule{From: one, To: other}, Rule{From: other, To: one})
}

// Isolate drops all traffic to and from a host. Isolate a host before you stop its program to simulate
// a loss of power: the others then see neither closed connections nor refused ones.
func (n *Network) Isolate(host *Host) (heal func()) { return n.Partition([]*Host{host}, nil) }

func (n *Network) changeFirewall(change func([]*filter) []*filter) {
	n.mu.Lock()
	defer n.mu.Unlock()
	old := n.firewall.Load()
	n.firewall.Store(&firewall{filters: change(slices.Clone(old.filters)), replaced: make(chan struct{})})
	close(old.replaced)
}

// firewall is an immutable list of rules.
type firewall struct {
	filters []*filter
	// replaced is closed when the rules change, which wakes the streams that they have stalled.
	replaced chan struct{}
}

// filter is a Rule with its hosts indexed.
type filter struct {
	rule     Rule
	from, to hostSet
}

type hostSet map[*Host]bool

func setOf(hosts []*Host) hostSet {
	set := hostSet{}
	for _, host := range hosts {
		set[host] = true
	}
	return set
}

func (s hostSet) matches(host *Host) bool { return len(s) == 0 || s[host] }

// blocking returns the first rule that blocks traffic on a route, or nil.
func (f *firewall) blocking(protocol string, r route) *Rule {
	if r.local() {
		return nil
	}
	for _, filter := range f.filters {
		rule := &filter.rule
		matchesProtocol := rule.Protocol == "" || rule.Protocol == protocol
		matchesPort := rule.Port == 0 || rule.Port == r.to.address.Port()
		if matchesProtocol && matchesPort && filter.from.matches(r.from.host) && filter.to.matches(r.to.host) {
			return rule
		}
	}
	return nil
}

func (f *firewall) allowsStream(r route) bool {
	return f.blocking("tcp", r) == nil && f.blocking("tcp", r.reversed()) == nil
}
