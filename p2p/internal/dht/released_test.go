package dht

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	kad "github.com/libp2p/go-libp2p-kad-dht"
	"github.com/libp2p/go-libp2p/core/crypto"
	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/sec"
	"github.com/libp2p/go-libp2p/core/transport"
	basichost "github.com/libp2p/go-libp2p/p2p/host/basic"
	"github.com/libp2p/go-libp2p/p2p/host/eventbus"
	"github.com/libp2p/go-libp2p/p2p/host/peerstore/pstoremem"
	"github.com/libp2p/go-libp2p/p2p/muxer/yamux"
	"github.com/libp2p/go-libp2p/p2p/net/swarm"
	"github.com/libp2p/go-libp2p/p2p/net/upgrader"
	libp2ptls "github.com/libp2p/go-libp2p/p2p/security/tls"
	"github.com/multiformats/go-multiaddr"
	manet "github.com/multiformats/go-multiaddr/net"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
)

// provingTLS sends its proof after the handshake, and accepts any.
type provingTLS struct {
	sec.SecureTransport
	proof []byte
}

func (p provingTLS) SecureInbound(ctx context.Context, raw net.Conn, id peer.ID) (sec.SecureConn, error) {
	return p.exchange(p.SecureTransport.SecureInbound(ctx, raw, id))
}

func (p provingTLS) SecureOutbound(ctx context.Context, raw net.Conn, id peer.ID) (sec.SecureConn, error) {
	return p.exchange(p.SecureTransport.SecureOutbound(ctx, raw, id))
}

func (p provingTLS) exchange(conn sec.SecureConn, err error) (sec.SecureConn, error) {
	if err == nil {
		_, err = conn.Write(p.proof)
	}
	if err == nil {
		_, err = io.CopyN(io.Discard, conn, identity.ProofSize)
	}
	return conn, err
}

// memoryTransport is libp2p's TCP transport over the in-memory network.
type memoryTransport struct {
	host     *memnet.Host
	upgrader transport.Upgrader
}

func (*memoryTransport) Protocols() []int                 { return []int{multiaddr.P_TCP} }
func (*memoryTransport) Proxy() bool                      { return false }
func (*memoryTransport) CanDial(multiaddr.Multiaddr) bool { return true }

func (m *memoryTransport) Dial(ctx context.Context, remote multiaddr.Multiaddr, id peer.ID) (transport.CapableConn, error) {
	_, address, _ := manet.DialArgs(remote)
	conn, err := m.host.Dial(ctx, address, nil)
	if err != nil {
		return nil, err
	}
	wrapped, _ := manet.WrapNetConn(conn)
	return m.upgrader.Upgrade(ctx, m, wrapped, p2pnet.DirOutbound, id, &p2pnet.NullScope{})
}

func (m *memoryTransport) Listen(local multiaddr.Multiaddr) (transport.Listener, error) {
	protocol, address, _ := manet.DialArgs(local)
	listener, err := m.host.Listen(context.Background(), protocol, address)
	if err != nil {
		return nil, err
	}
	wrapped, _ := manet.WrapNetListener(listener)
	return m.upgrader.UpgradeGatedMaListener(m, m.upgrader.GateMaListener(wrapped)), nil
}

// addReleased starts libp2p's own host and DHT, set up as in the first release.
func (c *cluster) addReleased() *kad.IpfsDHT {
	t := c.t
	own := c.newIdentity()
	id := identity.PeerID(own.Public)
	machine := c.network.AddHost(id.String(), memnet.Link{Latency: time.Millisecond})
	target := rpc.Target{ID: id, Address: netip.AddrPortFrom(machine.Addr(), 7441)}
	private, err := crypto.UnmarshalEd25519PrivateKey(own.Private)
	require.NoError(t, err)
	muxers := []upgrader.StreamMuxer{{ID: yamux.ID, Muxer: yamux.DefaultTransport}}
	encryption, err := libp2ptls.New(rpc.SecurityProtocol, private, muxers)
	require.NoError(t, err)
	upgrade, err := upgrader.New([]sec.SecureTransport{provingTLS{encryption, own.Proof()}}, muxers, nil, nil, nil)
	require.NoError(t, err)
	peers, err := pstoremem.NewPeerstore()
	require.NoError(t, err)
	require.NoError(t, peers.AddPrivKey(id, private))
	bus := eventbus.NewBus()
	sockets, err := swarm.NewSwarm(id, peers, bus)
	require.NoError(t, err)
	require.NoError(t, sockets.AddTransport(&memoryTransport{machine, upgrade}))
	require.NoError(t, sockets.AddListenAddr(target.Multiaddr()))
	host, err := basichost.NewHost(sockets, &basichost.HostOpts{EventBus: bus, DisableSignedPeerRecord: true})
	require.NoError(t, err)
	host.Start()
	table, err := kad.New(host, kad.Mode(kad.ModeServer), kad.ProtocolPrefix("/kuik-mesh"), kad.BucketSize(bucketSize), kad.DisableValues())
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = table.Close()
		_ = host.Close()
	})
	c.change(func() {
		c.members = append(c.members, Member{Target: target})
	})
	return table
}

func TestTheFirstReleaseAndThisOneFindEachOthersKeys(t *testing.T) {
	run(t, 12, func(t *testing.T, c *cluster) {
		ours := c.peers[0]
		released := []*kad.IpfsDHT{c.addReleased(), c.addReleased(), c.addReleased(), c.addReleased()}
		// Each knows only the one peer that has connected to it, and must walk from there.
		for _, m := range locked(c, func() []Member { return c.members[len(c.peers):] }) {
			_, err := ours.dht.getProviders(t.Context(), m, contentID(key).Hash())
			require.NoError(t, err)
		}
		time.Sleep(time.Second)
		// Among these keys are some with owners of either release.
		for i := range 8 {
			ourKey := fmt.Sprint("ours", i)
			theirKey := fmt.Sprint("theirs", i)
			ours.dht.Announce(ourKey)
			require.NoError(t, released[1].Provide(t.Context(), contentID(theirKey), true))
			time.Sleep(30 * time.Second) // long enough for this release to close their idle streams
			found, err := released[0].FindProviders(t.Context(), contentID(ourKey))
			require.NoError(t, err)
			require.NotEmpty(t, found)
			for _, provider := range found { // the library repeats one that it had first without an address
				assert.Equal(t, ours.id, provider.ID)
			}
			assert.Equal(t, []peer.ID{released[1].PeerID()}, c.peers[1].find(t, theirKey))
		}
	})
}
