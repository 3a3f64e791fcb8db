package gossip

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// newNode returns a node that listens and has not started.
func newNode(t *testing.T, host *memnet.Host, seeds ...string) *Node {
	t.Helper()
	ring, err := secret.Parse([]byte(strings.Repeat("x", 32) + "\n" + strings.Repeat("y", 32)))
	require.NoError(t, err)
	n, err := Listen(t.Context(), Config{
		Name: "self", Network: host, Bind: netip.AddrPortFrom(host.Addr(), 7440), Advertise: host.Addr(), Ring: ring,
		Members: membership.New(membership.Config{Name: "self"}), Log: slog.New(slog.DiscardHandler),
		Seeds: func(context.Context) []string { return seeds },
	})
	require.NoError(t, err)
	t.Cleanup(n.Close)
	n.Update(func(self *membership.Meta) { self.Protocol = membership.OldestProtocol })
	return n
}

func TestAddresses(t *testing.T) {
	host := memnet.New().AddHost("a", memnet.Link{})
	for _, test := range []struct{ listen, advertise, want string }{
		{":7440", "", "0.0.0.0:7440 10.0.0.1"},
		{"localhost:0", "", "127.0.0.1:0 127.0.0.1"},
		{"a:7440", "10.1.1.1", "10.0.0.1:7440 10.1.1.1"},
		{":7440", "fd00::1", "[::]:7440 fd00::1"},
		{"7440", "", "is not HOST:PORT"},
		{":65534", "", "with a port up to 65533"},
		{"nobody:7440", "", "no such host"},
		{":7440", "0.0.0.0", "not a usable IP address"},
	} {
		bind, advertised, err := Addresses(host, test.listen, test.advertise)
		if err != nil {
			require.ErrorContains(t, err, test.want)
		} else {
			assert.Equal(t, test.want, fmt.Sprint(bind, advertised))
		}
	}
}

func TestFormerAddressesDoNotCrowdOutSeeds(t *testing.T) {
	lan := memnet.New()
	n := newNode(t, lan.AddHost("self", memnet.Link{}), "self", "seed", "nobody")
	seed := lan.AddHost("seed", memnet.Link{})
	for i := range byte(20) {
		name := fmt.Sprint("dead-", i)
		n.cfg.Members.SetAlive(name, netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 1, 0, i}), 7440), membership.Meta{})
		n.cfg.Members.SetGone(name)
	}
	assert.Equal(t, []netip.AddrPort{netip.AddrPortFrom(seed.Addr(), 7440)}, n.missingSeeds(t.Context()))
	assert.Len(t, n.missingMembers(nil), joinsAtOnce)
}

func TestAPeerWithUnreadableGossipIsIncompatibleAndIsNotJoinedAgain(t *testing.T) {
	n := newNode(t, memnet.New().AddHost("self", memnet.Link{}), "127.0.0.1:1")
	delegate{n}.NotifyJoin(&memberlist.Node{Name: "odd", Addr: net.IPv4(127, 0, 0, 1), Port: 1, Meta: []byte("?")})
	odd := n.cfg.Members.Member("odd")
	assert.Equal(t, membership.Incompatible, odd.State)
	assert.Equal(t, "unknown", odd.Meta.Versions().String())
	assert.Empty(t, n.missingSeeds(t.Context()))
	assert.Empty(t, n.missingMembers(nil))
}

func TestEmptyPacketsDoNotReachMemberlist(t *testing.T) {
	n := newNode(t, memnet.New().AddHost("self", memnet.Link{}))
	for _, packet := range []string{"", "x"} {
		_, err := n.transport.WriteTo([]byte(packet), n.Address().String())
		require.NoError(t, err)
	}
	assert.Equal(t, "x", string((<-n.transport.PacketCh()).Buf))
}

func TestReceivingOutlastsErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		recovers := time.Now().Add(time.Hour)
		receive := func() (time.Time, error) {
			if time.Now().Before(recovers) {
				return time.Time{}, syscall.EMFILE
			}
			return time.Now(), nil
		}
		ctx, cancel := context.WithCancel(t.Context())
		received := make(chan time.Time)
		go forward(ctx, slog.New(slog.DiscardHandler), receive, received, func(time.Time) { recovers = time.Now().Add(time.Hour) })
		assert.WithinDuration(t, recovers, <-received, time.Second)
		cancel()
	})
}
