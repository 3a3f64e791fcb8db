package mesh

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
)

var (
	// ErrUnknownCall means that the peer responded, but has no handler for the method.
	ErrUnknownCall = rpc.ErrUnknownCall
	// ErrIncompatible is the result of any request to a member whose state is Incompatible.
	ErrIncompatible = errors.New("it speaks no version of the peer protocol that this peer speaks; run the same release everywhere")
)

// Method is a kind of call between peers. A call may be repeated, so its handler must be idempotent.
type Method[Request, Reply any] struct {
	// Name is part of the peer protocol.
	Name string
	// Patience is the timeout: how long a caller waits before it suspects the other peer.
	Patience time.Duration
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
func Call[Request, Reply any](ctx context.Context, m *Mesh, to string, method Method[Request, Reply], request Request) (Reply, error) {
	var reply Reply
	body, err := cbor.Marshal(request)
	if err == nil {
		body, err = m.call(ctx, to, method.Name, method.Patience, body)
	}
	if err == nil {
		err = cbor.Unmarshal(body, &reply)
	}
	if err != nil {
		return reply, fmt.Errorf("peer %s: %s: %w", to, method.Name, err)
	}
	return reply, nil
}

func (m *Mesh) call(ctx context.Context, to, method string, timeout time.Duration, request []byte) ([]byte, error) {
	member := m.View().Member(to)
	if member.Name == "" {
		return nil, errors.New("not in the member list")
	}
	if member.State == Incompatible {
		return nil, ErrIncompatible
	}
	target := rpc.Target{ID: member.id, Address: member.callAddress, Self: to == m.cfg.Name}
	reply, err := m.calls.Call(ctx, target, method, timeout, request)
	noResponse := errors.Is(err, rpc.ErrNoResponse)
	// A call that was too large to send, or that its caller cancelled, says nothing about the peer.
	if noResponse && ctx.Err() == nil {
		m.members.SetSuspect(to, true)
	} else if !noResponse && !errors.Is(err, rpc.ErrTooLarge) {
		m.members.SetSuspect(to, false)
	}
	return reply, err
}
