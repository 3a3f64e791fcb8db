package mesh

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/hashicorp/memberlist"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	gossipUse        = "gossip v1"
	broadcastTimeout = 700 * time.Millisecond
	freePortTries    = 10
)

func (m *Mesh) startGossip() (err error) {
	keys := m.cfg.Ring.Keys(gossipUse)
	if m.keyring, err = memberlist.NewKeyring(keys, keys[0]); err != nil {
		return err
	}
	cfg := memberlist.DefaultLANConfig()
	cfg.Name, cfg.Transport, cfg.Keyring, cfg.Logger = m.cfg.Name, m.socket, m.keyring, m.gossipLog()
	delegate := gossipDelegate{m}
	cfg.Delegate, cfg.Events, cfg.Conflict = delegate, delegate, delegate
	cfg.TCPTimeout = 3 * time.Second
	cfg.PushPullInterval = 10 * time.Second
	cfg.SuspicionMaxTimeoutMult = 3
	cfg.EnableCompression = false         // its buffers outweigh what it saves on small packets
	cfg.DeadNodeReclaimTime = time.Second // a replaced node keeps its name at a new address
	m.gossip, err = memberlist.Create(cfg)
	return err
}

func (m *Mesh) setGossipKeys(ring secret.Ring) error {
	keys := ring.Keys(gossipUse)
	for _, key := range keys {
		if err := m.keyring.AddKey(key); err != nil {
			return err
		}
	}
	// RemoveKey shifts the list under its readers unless the key is last, so first move the current ones to the front.
	order := keys[:1]
	if len(m.keyring.GetKeys()) > len(keys) {
		order = keys
	}
	for _, key := range slices.Backward(order) {
		if err := m.keyring.UseKey(key); err != nil {
			return err
		}
	}
	for _, retired := range slices.Backward(m.keyring.GetKeys()[len(keys):]) {
		if err := m.keyring.RemoveKey(retired); err != nil {
			return err
		}
	}
	return nil
}

// SetOffer changes what the others are told. This peer's own view changes at once.
func (m *Mesh) SetOffer(offer Offer) {
	m.selfMu.Lock()
	defer m.selfMu.Unlock()
	m.publishLocked(m.self.with(offer))
}

// SetZone moves this peer to another failure domain.
func (m *Mesh) SetZone(zone string) error {
	m.selfMu.Lock()
	defer m.selfMu.Unlock()
	changed := m.self
	changed.Zone = zone
	if !changed.fits() {
		return errLongZone
	}
	m.publishLocked(changed)
	return nil
}

func (m *Mesh) publishLocked(self meta) {
	m.self = self
	m.roster.alive(m.cfg.Name, m.socket.advertised, self)
	select {
	case m.selfChanged <- struct{}{}:
	default:
	}
}

func (m *Mesh) publishLoop() {
	for {
		select {
		case <-m.selfChanged:
			m.publishing.Lock()
			if !m.left {
				_ = m.gossip.UpdateNode(broadcastTimeout) // it goes on spreading after the timeout
			}
			m.publishing.Unlock()
		case <-m.ctx.Done():
			return
		}
	}
}

func (m *Mesh) leave() {
	m.publishing.Lock()
	defer m.publishing.Unlock()
	m.left = true
	m.selfMu.Lock()
	m.self.Leaving = true
	m.selfMu.Unlock()
	// If either times out, the others take us for dead, which is as safe.
	_ = m.gossip.UpdateNode(broadcastTimeout)
	_ = m.gossip.Leave(broadcastTimeout)
}

// gossipDelegate is called under memberlist's locks, so it only copies.
type gossipDelegate struct{ *Mesh }

func (d gossipDelegate) NodeMeta(int) []byte {
	d.selfMu.Lock()
	defer d.selfMu.Unlock()
	return d.self.encode()
}

func (gossipDelegate) NotifyMsg([]byte)                {}
func (gossipDelegate) GetBroadcasts(int, int) [][]byte { return nil }

func (d gossipDelegate) LocalState(bool) []byte {
	return exchangedState{Delays: d.roster.delays()}.encode()
}

func (d gossipDelegate) MergeRemoteState(data []byte, joining bool) {
	var state exchangedState
	if err := cbor.Unmarshal(data, &state); err != nil {
		d.log.Debug("cannot read a peer's gossip state", "error", err)
		return
	}
	d.roster.inherit(state.Delays, joining)
}

func (d gossipDelegate) NotifyJoin(node *memberlist.Node) {
	if node.Name != d.cfg.Name {
		d.log.Info("peer joined", "peer", node.Name, "address", node.Address())
	}
	d.NotifyUpdate(node)
}

func (d gossipDelegate) NotifyUpdate(node *memberlist.Node) {
	if node.Name == d.cfg.Name {
		return
	}
	ip, _ := netip.AddrFromSlice(node.Addr)
	address := netip.AddrPortFrom(ip.Unmap(), node.Port)
	about, err := decodeMeta(node.Meta, d.versions)
	if err == nil {
		d.roster.alive(node.Name, address, about)
		return
	}
	isNews := d.roster.incompatible(node.Name, address, about)
	if isNews {
		d.log.Warn("cannot work with a peer; run the same release everywhere", "peer", node.Name, "error", err)
	}
}

func (d gossipDelegate) NotifyLeave(node *memberlist.Node) {
	if node.Name != d.cfg.Name {
		d.log.Info("peer gone", "peer", node.Name)
		d.roster.gone(node.Name)
	}
}

func (d gossipDelegate) NotifyConflict(existing, other *memberlist.Node) {
	d.joins.fail(fmt.Errorf("two peers are named %q, at %s and %s; give each its own --name", existing.Name, existing.Address(), other.Address()))
}

func (m *Mesh) gossipLog() *log.Logger { return log.New(gossipLogWriter{m}, "", 0) }

type gossipLogWriter struct{ *Mesh }

func (w gossipLogWriter) Write(line []byte) (int, error) {
	text := strings.TrimSpace(string(line))
	if _, from, found := strings.Cut(text, "from="); found && undecryptable(text) {
		w.warnOtherSecret(from)
	} else {
		w.log.Debug("gossip", "detail", text)
	}
	return len(line), nil
}

// undecryptable goes by the text, as memberlist has no error value for this.
func undecryptable(message string) bool {
	return strings.Contains(strings.ToLower(message), "no installed keys could decrypt")
}

// gossipSocket lets Close interrupt memberlist's exchanges with peers that hang.
type gossipSocket struct {
	*memberlist.NetTransport
	ctx        context.Context
	advertised netip.AddrPort
}

func listenGossip(ctx context.Context, bind netip.AddrPort, advertise netip.Addr, logger *log.Logger) (*gossipSocket, error) {
	cfg := &memberlist.NetTransportConfig{BindAddrs: []string{bind.Addr().String()}, BindPort: int(bind.Port()), Logger: logger}
	transport, err := memberlist.NewNetTransport(cfg)
	// A free TCP port may be taken for UDP.
	for try := 1; err != nil && bind.Port() == 0 && try < freePortTries; try++ {
		transport, err = memberlist.NewNetTransport(cfg)
	}
	if err != nil {
		return nil, err
	}
	return &gossipSocket{transport, ctx, netip.AddrPortFrom(advertise, uint16(transport.GetAutoBindPort()))}, nil
}

func (s *gossipSocket) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return s.advertised.Addr().AsSlice(), int(s.advertised.Port()), nil
}

func (s *gossipSocket) DialAddressTimeout(to memberlist.Address, timeout time.Duration) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: timeout}).DialContext(s.ctx, "tcp", to.Addr)
	if err != nil {
		return nil, err
	}
	return interruptibleConn{conn, context.AfterFunc(s.ctx, func() { _ = conn.Close() })}, nil
}

type interruptibleConn struct {
	net.Conn
	release func() bool
}

func (c interruptibleConn) Close() error {
	c.release()
	return c.Conn.Close()
}
