package mesh

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/netip"
	"sync"
	"time"
)

const probeTimeout = 2 * time.Second

// Port is the result of trying one port of another peer, such as "UDP 7440".
type Port struct {
	Name string `cbor:"Name"`
	// Failure is empty if the port works.
	Failure string `cbor:"Failure"`
}

// Probing is the result of trying all ports between two peers.
type Probing struct {
	// Out are the other peer's ports, tried from here. In are ours, tried from there, and is empty if that peer could not be asked.
	Out, In []Port
	// Skew is the least by which the other peer's clock is ahead of ours. It is negative if that clock is behind.
	Skew time.Duration
}

var (
	probeBack = Method[struct{}, []Port]{Name: "probe.back", Patience: 3 * probeTimeout}
	readClock = Method[struct{}, int64]{Name: "probe.clock", Patience: probeTimeout}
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
		found.In, _ = Call(ctx, m, to.Name, probeBack, struct{}{}) // if this fails, Out shows why
	}
	outward.Wait()
	return found
}

func (m *Mesh) probePorts(ctx context.Context, to Member) []Port {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	connect := func(address netip.AddrPort) error { return m.tryConnect(ctx, address, nil) }
	checks := []struct {
		protocol string
		address  netip.AddrPort
		try      func(netip.AddrPort) error
	}{
		{"UDP", to.Address, func(address netip.AddrPort) error { return m.gossip.Ping(to.Name, address) }},
		{"TCP", to.Address, connect},
		{"TCP", to.callAddress, connect},
		{"TCP", to.BlobAddress, func(address netip.AddrPort) error { return m.tryConnect(ctx, address, m.TLS(&to)) }},
	}
	ports := make([]Port, len(checks))
	var trying sync.WaitGroup
	for i, check := range checks {
		trying.Go(func() {
			ports[i].Name = fmt.Sprint(check.protocol, " ", check.address.Port())
			if err := check.try(check.address); err != nil {
				ports[i].Failure = err.Error()
			}
		})
	}
	trying.Wait()
	return ports
}

// tryConnect opens a connection and closes it again. Unless secured is nil, it also makes a TLS handshake.
func (m *Mesh) tryConnect(ctx context.Context, address netip.AddrPort, secured *tls.Config) error {
	conn, err := m.cfg.Network.Dial(ctx, address.String(), nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	if secured == nil {
		return nil
	}
	return tls.Client(conn, secured).HandshakeContext(ctx)
}
