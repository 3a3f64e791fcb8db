// Package datagram exchanges a small request and its response with another peer over UDP, without a handshake.
//
// In a rollout every node asks the same few peers one question. A connection for each would cost those peers
// a millisecond and 4.7 KB, which is many times what the question does.
//
// A caller repeats its request until it hears of it. The other side remembers recent requests, so that it serves each once.
// Whatever goes wrong, the caller can still use a connection.
package datagram

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

// ID is a random number that names one exchange.
type ID uint64

// Link carries a peer's datagrams. Neither method may wait for the network.
type Link interface {
	// AddressOf reports false for a peer that is not a live member.
	AddressOf(peer.ID) (netip.AddrPort, bool)
	Send(packet []byte, to netip.AddrPort)
}

// Config describes one peer's Endpoint.
type Config struct {
	Identity *identity.Identity
	Link     Link
	// Serve returns the response to a request. ctx ends at Close.
	Serve func(ctx context.Context, from peer.ID, request []byte) []byte
}

// Endpoint is one peer's side of all exchanges. It is safe for concurrent use.
type Endpoint struct {
	cfg  Config
	self peer.ID

	mu       sync.Mutex
	outbound map[ID]*outbound
	inbound  *simplelru.LRU[inboundKey, *inbound]
	// serving counts the calls of Config.Serve that are running.
	serving int
	// blockedInARow counts the calls of NoteBlocked since a peer last answered in a datagram.
	blockedInARow int
	blockedAt     time.Time

	ctx     context.Context // ends at Close
	stop    context.CancelFunc
	workers sync.WaitGroup
}

// New returns an Endpoint that must be closed. Pass it each packet for which IsPacket is true.
func New(cfg Config) *Endpoint {
	e := &Endpoint{cfg: cfg, self: identity.PeerID(cfg.Identity.Public), outbound: map[ID]*outbound{}}
	e.inbound, _ = simplelru.NewLRU[inboundKey, *inbound](maxRemembered, nil) // fails only for a size below 1
	e.ctx, e.stop = context.WithCancel(context.Background())
	return e
}

// Close ends the contexts of Config.Serve, and waits for those calls.
func (e *Endpoint) Close() {
	e.mu.Lock()
	e.stop() // under the lock, so that no call starts during the wait below
	e.mu.Unlock()
	e.workers.Wait()
}

// Receive handles a packet, and ignores one that is not sealed for this peer. It does not wait.
func (e *Endpoint) Receive(packet []byte, source netip.AddrPort) {
	p, ok := e.open(packet)
	if !ok || e.ctx.Err() != nil {
		return
	}
	// A recorded packet could be sent again from a forged address. So a response goes to the member's
	// own address, and a peer that gossip has not brought yet gets only an answer that is smaller than its request.
	from := peer.ID(p.From)
	address, isMember := e.cfg.Link.AddressOf(from)
	switch {
	case p.Kind != kindRequest:
		e.receiveAnswer(p)
	case isMember:
		e.receiveRequest(p, remote{from, address})
	case p.Number == p.Last:
		e.send(remote{from, source}, p.ID, kindNeedsConnection, nil)
	}
}
