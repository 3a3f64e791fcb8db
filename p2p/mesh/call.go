package mesh

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/fxamacker/cbor/v2"
)

// maxMessageSize bounds each request and reply between peers.
const maxMessageSize = 16 << 20

const (
	callProtocol       = "/kuik-mesh/call/1"
	maxConcurrentCalls = 1024
	answerTimeout      = 30 * time.Second
	callAttempts       = 2
)

// ErrUnknownCall means that the peer answered, but has no handler for the method.
// Its text is part of the peer protocol: it is all that the first release sends.
var ErrUnknownCall = errors.New("this release does not know the call")

func unknownCall(method string) error { return fmt.Errorf("%w %.64q", ErrUnknownCall, method) }

// Method is a kind of call between peers.
type Method[Request, Reply any] struct {
	// Name is part of the peer protocol.
	Name string
	// Patience is how long a caller waits before it suspects the other peer.
	Patience time.Duration
}

var ping = Method[struct{}, struct{}]{Name: "ping", Patience: 2 * time.Second}

// envelope is one message: a request names its method, and a reply may carry an error.
type envelope struct {
	Method string          `cbor:"1,keyasint,omitempty"`
	Error  string          `cbor:"2,keyasint,omitempty"`
	Body   cbor.RawMessage `cbor:"3,keyasint,omitempty"`
}

type handler func(ctx context.Context, from Member, body []byte) ([]byte, error)

// Handle registers the answer to a method, before Start. from is the zero Member
// when the caller has proved the secret but gossip has not brought its name yet.
func Handle[Request, Reply any](m *Mesh, method Method[Request, Reply], answer func(ctx context.Context, from Member, request Request) (Reply, error)) {
	m.handlers[method.Name] = func(ctx context.Context, from Member, body []byte) ([]byte, error) {
		var request Request
		if err := cbor.Unmarshal(body, &request); err != nil {
			return nil, fmt.Errorf("unreadable request: %w", err)
		}
		reply, err := answer(ctx, from, request)
		if err != nil {
			return nil, err
		}
		return cbor.Marshal(reply)
	}
}

// Call asks a peer, which may be this one. A peer that does not answer within the
// method's patience becomes suspect, and one that answers stops being so,
// even if its answer is an error such as ErrUnknownCall.
func Call[Request, Reply any](ctx context.Context, m *Mesh, to string, method Method[Request, Reply], request Request) (Reply, error) {
	var reply Reply
	body, err := cbor.Marshal(request)
	if err == nil {
		body, err = m.exchange(ctx, to, method.Patience, envelope{Method: method.Name, Body: body})
	}
	if err == nil {
		err = cbor.Unmarshal(body, &reply)
	}
	if err != nil {
		return reply, fmt.Errorf("peer %s: %s: %w", to, method.Name, err)
	}
	return reply, nil
}

func (m *Mesh) exchange(ctx context.Context, to string, patience time.Duration, request envelope) ([]byte, error) {
	member := m.View().Member(to)
	if member.Name == "" {
		return nil, errors.New("not in the roster")
	}
	if member.State == Incompatible {
		return nil, ErrIncompatible
	}
	frame, err := encodeFrame(request)
	if err != nil {
		return nil, err
	}
	start := time.Now()
	limited, cancel := context.WithTimeout(ctx, m.latency.stretch(start, patience))
	defer cancel()
	if to == m.cfg.Name {
		return m.dispatch(limited, member, request)
	}
	var reply envelope
	// Every method is safe to repeat, and the first try may meet a connection that has just died.
	for range callAttempts {
		if reply, err = m.roundTrip(limited, member, frame); err == nil || limited.Err() != nil {
			break
		}
	}
	if err != nil {
		if ctx.Err() == nil {
			m.Suspect(to)
		}
		return nil, err
	}
	m.latency.note(time.Now(), time.Since(start), patience)
	m.roster.suspect(to, false)
	if reply.Error != "" {
		return nil, remoteError(request.Method, reply.Error)
	}
	return reply.Body, nil
}

// remoteError compares the whole text, so that a handler's own failure to call a third peer is not mistaken for ErrUnknownCall.
func remoteError(method, text string) error {
	if unknown := unknownCall(method); text == unknown.Error() {
		return unknown
	}
	return errors.New(text)
}

func (m *Mesh) dispatch(ctx context.Context, from Member, request envelope) ([]byte, error) {
	answer, known := m.handlers[request.Method]
	if !known {
		return nil, unknownCall(request.Method)
	}
	return answer(ctx, from, request.Body)
}
