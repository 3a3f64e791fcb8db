//go:build e2e

package membertest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/dht"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// callTimeout is far longer than a real peer waits, so that a late answer is measured and not only missed.
	callTimeout = 10 * time.Second
	// busyDelay is the average pause before a call that was answered with "busy" is made again.
	busyDelay = 200 * time.Millisecond
)

var ping = mesh.Method[struct{}, struct{}]{Name: "ping"}

// handler serves one method for every member. The request and the response are CBOR.
type handler func(ctx context.Context, to *Member, request []byte) ([]byte, error)

// Handle registers how every member answers a method, before Start.
func Handle[Request, Reply any](
	m *Mesh, method mesh.Method[Request, Reply], serve func(ctx context.Context, to *Member, request Request) (Reply, error),
) {
	m.handlers[method.Name] = func(ctx context.Context, to *Member, body []byte) ([]byte, error) {
		var request Request
		if err := cbor.Unmarshal(body, &request); err != nil {
			return nil, err
		}
		reply, err := serve(ctx, to, request)
		if err != nil {
			return nil, err
		}
		return cbor.Marshal(reply)
	}
}

// AnswerLikeThePeer makes every member answer a method with what the real peer first answered to the same request. Call it before Start.
func (m *Mesh) AnswerLikeThePeer(method string) {
	var mu sync.Mutex
	replies := map[string][]byte{}
	m.handlers[method] = func(ctx context.Context, to *Member, request []byte) (reply []byte, err error) {
		mu.Lock()
		defer mu.Unlock()
		if replies[string(request)] == nil {
			replies[string(request)], err = to.call(ctx, method, false, request)
		}
		return replies[string(request)], err
	}
}

// Call sends a request from a member to the real peer, and records how it answered.
func Call[Request, Reply any](ctx context.Context, from *Member, method mesh.Method[Request, Reply], request Request) (Reply, error) {
	var reply Reply
	body, err := cbor.Marshal(request)
	if err == nil {
		body, err = from.call(ctx, method.Name, method.Datagrams && !from.mesh.connectionsOnly.Load(), body)
	}
	if err == nil {
		err = cbor.Unmarshal(body, &reply)
	}
	if err != nil {
		return reply, fmt.Errorf("%s from %s: %w", method.Name, from.Name, err)
	}
	return reply, nil
}

// Ping makes the cheapest call to the real peer.
func (p *Member) Ping(ctx context.Context) error {
	_, err := Call(ctx, p, ping, struct{}{})
	return err
}

func (p *Member) call(ctx context.Context, method string, datagrams bool, request []byte) ([]byte, error) {
	h, err := p.openHost()
	if err != nil {
		return nil, err
	}
	target, err := p.mesh.target()
	if err != nil {
		return nil, err
	}
	target.Datagrams = datagrams && p.mesh.peer().Meta.Datagrams
	for first := time.Now(); ; {
		start := time.Now()
		reply, err := h.endpoint.Call(ctx, target, method, callTimeout, request)
		answer := Answer{Method: method, Took: time.Since(start), Err: err}
		if errors.Is(err, rpc.ErrBusy) && time.Since(first) < callTimeout {
			answer.Busy = true
			answer.Err = nil
		}
		// A call that ends because its caller has stopped says nothing about the peer.
		if ctx.Err() == nil && !h.closed.Load() {
			p.mesh.answers.add(answer)
		}
		if !answer.Busy || !Pause(ctx, busyDelay/2+rand.N(busyDelay)) {
			return reply, err
		}
	}
}

// UseConnectionsOnly turns on or off the members' doing without datagrams, as peers of the first release do.
func (m *Mesh) UseConnectionsOnly(on bool) { m.connectionsOnly.Store(on) }

func (m *Mesh) peer() membership.Member { return m.gossip.members.Member(m.cfg.PeerName) }

// target is the real peer.
func (m *Mesh) target() (rpc.Target, error) {
	member := m.peer()
	if member.Name == "" {
		return rpc.Target{}, errors.New("the real peer has not joined")
	}
	return rpc.Target{ID: member.ID, Address: netip.AddrPortFrom(member.Address.Addr(), member.Meta.CallPort)}, nil
}

// Reciprocate turns on or off the load that the others' background work puts on a peer. All peers run the same loops, so each
// is dialled as often as it dials. While it is on, a random member pings the real peer for each connection that the peer opens.
func (m *Mesh) Reciprocate(on bool) { m.reciprocal.Store(on) }

// Reciprocating reports what Reciprocate last set. A handler of a background call then makes the same call back.
func (m *Mesh) Reciprocating() bool { return m.reciprocal.Load() }

// Random returns a live member.
func (m *Mesh) Random() *Member {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.live[m.random.IntN(len(m.live))]
}

// listenForCalls passes each connection to the member whose address was dialled.
func (m *Mesh) listenForCalls() error {
	listener, err := m.network.Listen(m.ctx, "tcp", netip.AddrPortFrom(netip.IPv4Unspecified(), callPort).String())
	if err != nil {
		return err
	}
	context.AfterFunc(m.ctx, func() { _ = listener.Close() })
	m.Go(func(context.Context) {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			m.Go(func(context.Context) {
				h, err := m.at(localAddress(conn)).openHost()
				if err != nil {
					_ = conn.Close()
					return
				}
				h.listener.deliver(conn)
			})
			if m.Reciprocating() {
				m.Go(func(ctx context.Context) { _ = m.Random().Ping(ctx) }) // the result is recorded
			}
		}
	})
	return nil
}

// OpenHosts starts the libp2p host of every member now. Each would otherwise start at its first call, and take CPU from the real peer then.
func (m *Mesh) OpenHosts() error {
	for _, member := range m.Members() {
		if _, err := member.openHost(); err != nil {
			return err
		}
	}
	return nil
}

// host is one run of a member's side of all calls.
type host struct {
	endpoint *rpc.Endpoint
	listener *sharedListener
	closed   atomic.Bool
}

// openHost fails for a nil or dead member.
func (p *Member) openHost() (*host, error) {
	if p == nil {
		return nil, errDead
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.dead.Load() {
		return nil, errDead
	}
	if p.host != nil {
		return p.host, nil
	}
	m := p.mesh
	id, err := identity.New(p.key, m.cfg.Ring)
	if err != nil {
		return nil, err
	}
	h := &host{listener: newSharedListener(netip.AddrPortFrom(p.address, callPort))}
	h.endpoint, err = rpc.Listen(rpc.Config{
		Network: hostNetwork{m.network, h.listener}, Bind: h.listener.address, Advertise: p.address, Identity: id, Datagrams: datagramLink{m},
		OnOtherSecret: func(string) {}, OnHandshakeFailed: func(peer.ID) {},
	})
	if err != nil {
		return nil, err
	}
	for method, serve := range m.handlers {
		h.endpoint.Handle(method, func(ctx context.Context, _ peer.ID, request []byte) ([]byte, error) { return serve(ctx, p, request) })
	}
	// The member stores and returns announcements. It names no closer member, which only the first release would ask.
	dht.New(dht.Config{
		Endpoint: h.endpoint, Members: func() []dht.Member { return nil }, Epoch: func() uint64 { return 0 }, OnRequest: func(string) {},
	})
	h.endpoint.Start()
	p.host = h
	return h, nil
}

func (p *Member) closeHost() {
	p.mu.Lock()
	h := p.host
	p.host = nil
	p.mu.Unlock()
	if h != nil {
		h.closed.Store(true)
		h.endpoint.Close()
	}
}
