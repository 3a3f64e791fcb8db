// Package reachability reads blobs from other peers, and remembers those whose blob port cannot be
// reached, so that a firewall delays one pull and not every pull.
//
// Only the TCP connect counts. The kernel completes it for a peer that is too busy to answer.
package reachability

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/transfer"
)

// maxListed bounds the lists of peers that a Client returns.
const maxListed = 100

// ErrUnreachable means that no TCP connection can be made to the peer's blob port.
var ErrUnreachable = errors.New("its blob port cannot be reached")

// Peer answers calls, but its blob port cannot be reached.
type Peer struct {
	// Address is the HOST:PORT of the blob port.
	Name, Address string
	Since         time.Time
}

// process is one run of a peer. What is known of it says nothing about its successor.
type process struct {
	name string
	boot int64
}

func processOf(m mesh.Member) process { return process{m.Name, m.Boot} }

// failure is what is remembered of a process that could not be reached.
type failure struct {
	since, probed time.Time
	// firewalled is set once the peer has answered a call meanwhile. Until then it may merely have stopped.
	firewalled bool
}

// opening is a call of Open that has had no response yet.
type opening struct {
	from   process
	cancel context.CancelCauseFunc
}

// Client is a transfer.Client that does not wait for unreachable peers. It is safe for concurrent use.
type Client struct {
	mesh        *mesh.Mesh
	transfers   *transfer.Client
	peerTimeout time.Duration
	log         *slog.Logger

	ctx     context.Context // ends at Close
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu       sync.Mutex
	failures map[process]*failure
	probing  map[process]bool
	openings map[*opening]bool
	// lastReached is when any peer's blob port was last reached.
	lastReached time.Time
	// reports holds when each peer last said that it cannot reach this one.
	reports map[string]time.Time
}

// New returns a Client, which works in the background until Close. Call it before m.Start.
func New(m *mesh.Mesh, peerTimeout time.Duration, log *slog.Logger) *Client {
	c := &Client{
		mesh: m, transfers: transfer.NewClient(m), peerTimeout: peerTimeout, log: log,
		failures: map[process]*failure{}, probing: map[process]bool{}, openings: map[*opening]bool{}, reports: map[string]time.Time{},
	}
	c.ctx, c.stop = context.WithCancel(context.Background())
	mesh.Handle(m, report, c.handleReport)
	c.workers.Go(c.probeInRounds)
	return c
}

// Close ends the background work, and drops the connections that are not in use.
func (c *Client) Close() {
	c.mu.Lock() // so that no probe starts after Wait has
	c.stop()
	c.mu.Unlock()
	c.workers.Wait()
	c.transfers.CloseIdle()
}

// Open is transfer.Client.Open. It fails with ErrUnreachable after twice the peer timeout if no
// TCP connection can be made, and at once if the peer refuses one or is known to be unreachable.
func (c *Client) Open(ctx context.Context, from mesh.Member, request transfer.Request) (transfer.About, io.ReadCloser, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	o := &opening{processOf(from), cancel}
	if !c.begin(o, from) {
		cancel(nil)
		return transfer.About{}, nil, ErrUnreachable
	}
	// The request may have gone out on a pooled connection, so only a new one tells a firewall from a slow peer.
	overdue := time.AfterFunc(c.peerTimeout/4, func() { c.startProbe(from) })
	about, body, err := c.transfers.Open(ctx, from, request)
	overdue.Stop()
	c.end(o)

	switch {
	case errors.Is(context.Cause(ctx), ErrUnreachable):
		if err == nil {
			_ = body.Close() // it cannot be read, since ctx has ended
		}
		err = ErrUnreachable
	case err == nil, errors.Is(err, transfer.ErrAbsent), errors.Is(err, transfer.ErrOutOfTurn):
		c.reached(from)
	case ctx.Err() == nil && isRefusal(err):
		c.failed(ctx, from, false)
		err = ErrUnreachable
	}
	if err != nil {
		cancel(nil)
		return transfer.About{}, nil, err
	}
	return about, cancelOnClose{body, cancel}, nil
}

// isRefusal reports whether a dial was answered with an error, such as a reset or "no route to host".
func isRefusal(err error) bool {
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && failed.Op == "dial" && !failed.Timeout()
}

type cancelOnClose struct {
	io.ReadCloser
	cancel context.CancelCauseFunc
}

func (b cancelOnClose) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}

// begin registers an opening, unless its peer is known to be unreachable.
func (c *Client) begin(o *opening, from mesh.Member) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.failures[o.from]
	if known == nil {
		c.openings[o] = true
		return true
	}
	// The peer is wanted, so it does not wait for its turn in the rounds.
	if time.Since(known.probed) >= roundInterval {
		c.startProbeLocked(from)
	}
	return false
}

func (c *Client) end(o *opening) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.openings, o)
}

func (c *Client) reached(peer mesh.Member) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if known := c.failures[processOf(peer)]; known != nil && known.firewalled {
		c.log.Info("a peer's blob port can be reached again", "peer", peer.Name, "address", peer.BlobAddress)
	}
	delete(c.failures, processOf(peer))
	c.lastReached = time.Now()
}

// failed remembers a peer and ends the openings that wait for it, unless ctx has ended.
// ctx is checked under the lock, so that a dial that succeeds at the same moment prevails.
func (c *Client) failed(ctx context.Context, peer mesh.Member, firewalled bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ctx.Err() != nil {
		return
	}
	key := processOf(peer)
	known := c.failures[key]
	if known == nil {
		known = &failure{since: time.Now(), probed: time.Now()}
		c.failures[key] = known
	}
	if firewalled && !known.firewalled {
		known.firewalled = true
		c.log.Warn("a peer answers calls, but its blob port cannot be reached; allow TCP to that port between all nodes",
			"peer", peer.Name, "address", peer.BlobAddress)
	}
	for o := range c.openings {
		if o.from == key {
			o.cancel(ErrUnreachable)
		}
	}
}

// Unreachable lists, by name, up to 100 peers that answer calls while their blob port cannot be reached.
func (c *Client) Unreachable() []Peer {
	c.mu.Lock()
	defer c.mu.Unlock()
	peers := c.firewalledLocked()
	slices.SortFunc(peers, func(a, b Peer) int { return cmp.Compare(a.Name, b.Name) })
	return peers[:min(len(peers), maxListed)]
}

// Blocked reports whether two or more peers have become unreachable since any peer was last reached.
// The next peer is then likely to be unreachable too.
func (c *Client) Blocked() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.blockedLocked()
}

func (c *Client) blockedLocked() bool {
	recent := slices.DeleteFunc(c.firewalledLocked(), func(p Peer) bool { return !p.Since.After(c.lastReached) })
	return len(recent) >= 2
}

func (c *Client) firewalledLocked() []Peer {
	view := c.mesh.View()
	var peers []Peer
	for key, known := range c.failures {
		member := view.Member(key.name)
		if known.firewalled && member.Responsive() && member.Boot == key.boot {
			peers = append(peers, Peer{Name: key.name, Address: member.BlobAddress.String(), Since: known.since})
		}
	}
	return peers
}
