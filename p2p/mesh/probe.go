package mesh

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"
)

const (
	probePatience = 2 * time.Second
	// A datagram may be lost on a link that works.
	pingTries = 3
)

// Port is one of the ways from a peer to another, such as "UDP 7440".
type Port struct {
	Name string `cbor:"Name"`
	// Failure is empty if the port works.
	Failure string `cbor:"Failure"`
}

// Probing is the state of the ways between two peers.
type Probing struct {
	// Out leads to the other peer. In leads back, and is empty if that peer could not be asked to try.
	Out, In []Port
	// Skew is how far the other peer's clock is at least ahead of ours, or behind if negative.
	Skew time.Duration
}

var (
	probeBack = Method[struct{}, []Port]{Name: "probe.back", Patience: 3 * probePatience}
	readClock = Method[struct{}, int64]{Name: "probe.clock", Patience: probePatience}
)

func (m *Mesh) handleProbes() {
	Handle(m, readClock, func(context.Context, Member, struct{}) (int64, error) { return time.Now().UnixNano(), nil })
	Handle(m, probeBack, func(ctx context.Context, from Member, _ struct{}) ([]Port, error) {
		if from.Name == "" {
			return nil, nil
		}
		return m.probePorts(ctx, from), nil
	})
}

// Probe tries each port between this peer and another, in both directions and on new connections.
func (m *Mesh) Probe(ctx context.Context, to Member) Probing {
	var found Probing
	var outward sync.WaitGroup
	outward.Go(func() { found.Out = m.probePorts(ctx, to) })
	asked := time.Now()
	if clock, err := Call(ctx, m, to.Name, readClock, struct{}{}); err == nil {
		theirs := time.Unix(0, clock)
		found.Skew = max(time.Until(theirs), 0) + min(theirs.Sub(asked), 0)
		found.In, _ = Call(ctx, m, to.Name, probeBack, struct{}{}) // Out says why it cannot be asked
	}
	outward.Wait()
	return found
}

func (m *Mesh) probePorts(ctx context.Context, to Member) []Port {
	ctx, cancel := context.WithTimeout(ctx, probePatience)
	defer cancel()
	ways := []struct {
		protocol string
		address  netip.AddrPort
		try      func(netip.AddrPort) error
	}{
		{"UDP", to.Address, func(address netip.AddrPort) error { return m.pingGossip(to.Name, address) }},
		{"TCP", to.Address, func(address netip.AddrPort) error { return touch(ctx, address, nil) }},
		{"TCP", to.callAddress, func(address netip.AddrPort) error { return touch(ctx, address, nil) }},
		{"TCP", to.BlobAddress, func(address netip.AddrPort) error { return touch(ctx, address, m.TLS(&to)) }},
	}
	ports := make([]Port, len(ways))
	var trying sync.WaitGroup
	for i, way := range ways {
		trying.Go(func() {
			ports[i].Name = fmt.Sprint(way.protocol, " ", way.address.Port())
			if err := way.try(way.address); err != nil {
				ports[i].Failure = err.Error()
			}
		})
	}
	trying.Wait()
	return ports
}

func (m *Mesh) pingGossip(name string, address netip.AddrPort) (err error) {
	for range pingTries {
		if _, err = m.gossip.Ping(name, net.UDPAddrFromAddrPort(address)); err == nil {
			return nil
		}
	}
	return err
}

// touch connects, shakes hands if secured is given, and hangs up.
func touch(ctx context.Context, address netip.AddrPort, secured *tls.Config) error {
	conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", address.String())
	if err != nil {
		return err
	}
	defer conn.Close()
	if secured == nil {
		return nil
	}
	return tls.Client(conn, secured).HandshakeContext(ctx)
}
