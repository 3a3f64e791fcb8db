package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
)

// The delay before a busy peer is called again doubles from firstBusyDelay to maxBusyDelay.
const (
	firstBusyDelay = 50 * time.Millisecond
	maxBusyDelay   = time.Second
)

var (
	// ErrUnknownCall means that the peer responded, but has no handler for the method.
	ErrUnknownCall = rpc.ErrUnknownCall
	// ErrBusy means that the peer is running but overloaded, or that this one is. It makes no peer suspect.
	// A handler that has no room for a call returns it unwrapped.
	ErrBusy = rpc.ErrBusy
	// ErrIncompatible is the result of any request to a member whose state is Incompatible.
	ErrIncompatible = errors.New("it speaks no version of the peer protocol that this peer speaks; run the same release everywhere")
)

// Method is a kind of call between peers. A call may be repeated, so its handler must be idempotent.
type Method[Request, Reply any] struct {
	// Name is part of the peer protocol.
	Name string
	// Patience is the timeout: how long a caller waits before it suspects the other peer. A peer
	// that has to be dialled gets that long for its handshake, and that long again for its response.
	Patience time.Duration
	// BusyPatience is how long a caller goes on repeating the call to a busy peer. If it is 0, Patience applies.
	BusyPatience time.Duration
	// Datagrams spares a small call the handshake in a large mesh, where most peers have no connection to each other. Such a
	// call is protected as gossip is, by the secret alone. So it must carry no credential, and do no harm if it is replayed.
	Datagrams bool
}

// Handle registers the handler of a method, before Start. from is the zero Member
// when the caller has shown that it has the secret, but gossip has not brought its name yet.
func Handle[Request, Reply any](
	m *Mesh, method Method[Request, Reply], handler func(ctx context.Context, from Member, request Request) (Reply, error),
) {
	m.calls.Handle(method.Name, func(ctx context.Context, from peer.ID, body []byte) ([]byte, error) {
		m.served.add(method.Name)
		var request Request
		if err := cbor.Unmarshal(body, &request); err != nil {
			return nil, fmt.Errorf("unreadable request: %w", err)
		}
		reply, err := handler(ctx, m.View().memberByID(from), request)
		if err != nil {
			return nil, err
		}
		return cbor.Marshal(reply)
	})
}

// Call sends a request to a peer, which may be this one. A peer that does not respond within the method's
// timeout becomes suspect. One that responds stops being suspect, even if it responds with an error such as ErrUnknownCall.
// A call to a busy peer is repeated after random delays, and ends with ErrBusy.
func Call[Request, Reply any](ctx context.Context, m *Mesh, to string, method Method[Request, Reply], request Request) (Reply, error) {
	var reply Reply
	body, err := cbor.Marshal(request)
	if err == nil {
		request := body
		err = retryBusy(ctx, cmp.Or(method.BusyPatience, method.Patience), func() (err error) {
			body, err = m.call(ctx, to, method.Name, method.Patience, method.Datagrams, request)
			return err
		})
	}
	if err == nil {
		err = cbor.Unmarshal(body, &reply)
	}
	if err != nil {
		return reply, fmt.Errorf("peer %s: %s: %w", to, method.Name, err)
	}
	return reply, nil
}

// retryBusy repeats attempt while that fails with ErrBusy and there is time for the next one to start.
func retryBusy(ctx context.Context, patience time.Duration, attempt func() error) error {
	backoff := loop.Backoff{Initial: firstBusyDelay, Max: maxBusyDelay}
	deadline := time.Now().Add(patience)
	for retries := 0; ; retries++ {
		err := attempt()
		if !errors.Is(err, ErrBusy) {
			return err
		}
		delay := backoff.Delay(retries)
		delay = delay/2 + rand.N(delay) // callers that were refused together must not return together
		if delay > time.Until(deadline) || !loop.Sleep(ctx, delay) {
			return err
		}
	}
}

func (m *Mesh) call(ctx context.Context, to, method string, timeout time.Duration, datagrams bool, request []byte) ([]byte, error) {
	view := m.View()
	member := view.Member(to)
	if member.Name == "" {
		return nil, errors.New("not in the member list")
	}
	if member.State == Incompatible {
		return nil, ErrIncompatible
	}
	target := m.targetOf(&member)
	// Only a connection clears a suspicion, or a peer whose port for calls is blocked would be suspected and cleared in turn.
	target.Datagrams = datagrams && member.datagrams && member.Responsive() && len(view.Live) > fullMesh
	reply, err := m.calls.Call(ctx, target, method, timeout, request)
	noResponse := errors.Is(err, rpc.ErrNoResponse)
	// A call that was too large to send, or that its caller cancelled, says nothing about the peer. Nor does ErrBusy, which may be our own.
	if noResponse && ctx.Err() == nil {
		m.members.SetSuspect(to, true)
	} else if !noResponse && !errors.Is(err, rpc.ErrTooLarge) && !errors.Is(err, ErrBusy) {
		m.members.SetSuspect(to, false)
	}
	return reply, err
}

func (m *Mesh) targetOf(member *Member) rpc.Target {
	return rpc.Target{ID: member.id, Address: member.callAddress, Self: member.Name == m.cfg.Name}
}

// datagramLink carries the datagrams of calls over the gossip port.
type datagramLink struct{ mesh *Mesh }

func (l datagramLink) AddressOf(id peer.ID) (netip.AddrPort, bool) {
	member := l.mesh.View().memberByID(id)
	return member.Address, member.Live()
}

func (l datagramLink) Send(packet []byte, to netip.AddrPort) { l.mesh.gossip.SendDatagram(packet, to) }
