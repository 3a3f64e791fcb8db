package memnet_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
)

const mib = 1 << 20

// connect returns both ends of a connection to port 80 of server.
func connect(t *testing.T, client, server *memnet.Host) (dialed, accepted net.Conn) {
	t.Helper()
	listener, err := server.Listen(t.Context(), "tcp", ":80")
	require.NoError(t, err)
	defer listener.Close()
	dialed, err = client.Dial(t.Context(), server.Addr().String()+":80", nil)
	require.NoError(t, err)
	accepted, err = listener.Accept()
	require.NoError(t, err)
	return dialed, accepted
}

// onTwoHosts runs a test in a bubble, on two hosts with the same link.
func onTwoHosts(t *testing.T, link memnet.Link, test func(t *testing.T, lan *memnet.Network, a, b *memnet.Host)) {
	memnet.Bubble(t, func(t *testing.T) {
		lan := memnet.New()
		test(t, lan, lan.AddHost("a", link), lan.AddHost("b", link))
	})
}

func timed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

// transfer sends size bytes and the end of the stream, and waits until they have been read.
func transfer(t *testing.T, from, to net.Conn, size int) {
	go func() {
		defer from.Close()
		_, err := from.Write(make([]byte, size))
		assert.NoError(t, err)
	}()
	n, err := io.Copy(io.Discard, to)
	assert.NoError(t, err)
	assert.EqualValues(t, size, n)
}

func dialWithin(t *testing.T, timeout time.Duration, from *memnet.Host, address string) error {
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	_, err := from.Dial(ctx, address, nil)
	return err
}

func TestConnectionsKeepTheContractOfNetConn(t *testing.T) {
	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		lan := memnet.New()
		dialed, accepted := connect(t, lan.AddHost("a", memnet.Link{}), lan.AddHost("b", memnet.Link{}))
		stop := func() {
			_ = dialed.Close()
			_ = accepted.Close()
		}
		return dialed, accepted, stop, nil
	})
}

func TestLatencyIsTheSumOfBothLinks(t *testing.T) {
	onTwoHosts(t, memnet.Link{Latency: time.Millisecond}, func(t *testing.T, _ *memnet.Network, a, b *memnet.Host) {
		b.SetLink(memnet.Link{Latency: 4 * time.Millisecond})
		var dialed, accepted net.Conn
		assert.Equal(t, 10*time.Millisecond, timed(func() { dialed, accepted = connect(t, a, b) }))
		assert.Equal(t, 5*time.Millisecond, timed(func() { transfer(t, dialed, accepted, 100) }))
	})
}

func TestStreamsShareAHostsBandwidthInEachDirection(t *testing.T) {
	for name, test := range map[string]struct {
		uploads, downloads int
		want               time.Duration
	}{
		"one upload":      {uploads: 1, want: 4 * time.Second},
		"three uploads":   {uploads: 3, want: 12 * time.Second},
		"three downloads": {downloads: 3, want: 12 * time.Second},
		"one of each":     {uploads: 1, downloads: 1, want: 4 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			onTwoHosts(t, memnet.Link{}, func(t *testing.T, _ *memnet.Network, slow, fast *memnet.Host) {
				slow.SetLink(memnet.Link{Bandwidth: mib})
				var transfers sync.WaitGroup
				for i := range test.uploads + test.downloads {
					from, to := connect(t, slow, fast)
					if i >= test.uploads {
						from, to = to, from
					}
					transfers.Go(func() { transfer(t, from, to, 4*mib) })
				}
				assert.Equal(t, test.want, timed(transfers.Wait))
			})
		})
	}
}

func TestASmallMessageDoesNotQueueBehindALargeTransfer(t *testing.T) {
	onTwoHosts(t, memnet.Link{Bandwidth: mib}, func(t *testing.T, _ *memnet.Network, a, b *memnet.Host) {
		var large sync.WaitGroup
		defer large.Wait()
		largeFrom, largeTo := connect(t, a, b)
		large.Go(func() { transfer(t, largeFrom, largeTo, 4*mib) })
		time.Sleep(time.Second)
		from, to := connect(t, a, b)
		assert.Less(t, timed(func() { transfer(t, from, to, 100) }), time.Millisecond)
	})
}

func TestAWriteWaitsForTheReaderAndFailsOnceItHasClosed(t *testing.T) {
	onTwoHosts(t, memnet.Link{Latency: time.Millisecond}, func(t *testing.T, _ *memnet.Network, a, b *memnet.Host) {
		dialed, accepted := connect(t, a, b)
		require.NoError(t, dialed.SetWriteDeadline(time.Now().Add(time.Minute)))
		n, err := dialed.Write(make([]byte, mib))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.Equal(t, 256<<10, n)

		require.NoError(t, dialed.SetWriteDeadline(time.Time{}))
		_, err = dialed.Write(make([]byte, 24))
		require.NoError(t, err, "a TLS alert does not wait")
		require.NoError(t, accepted.Close())
		assert.Equal(t, 2*time.Millisecond, timed(func() { _, err = dialed.Write(make([]byte, 100)) }))
		require.ErrorIs(t, err, syscall.EPIPE)
	})
}

func TestAHalfClosedConnectionStillReads(t *testing.T) {
	onTwoHosts(t, memnet.Link{}, func(t *testing.T, _ *memnet.Network, a, b *memnet.Host) {
		dialed, accepted := connect(t, a, b)
		require.NoError(t, dialed.(interface{ CloseWrite() error }).CloseWrite())
		request, err := io.ReadAll(accepted)
		require.NoError(t, err)
		assert.Empty(t, request)
		transfer(t, accepted, dialed, 100)
	})
}

func TestADialIsRefusedAtOnceOrDroppedUntilItTimesOut(t *testing.T) {
	onTwoHosts(t, memnet.Link{Latency: time.Millisecond}, func(t *testing.T, lan *memnet.Network, a, b *memnet.Host) {
		require.ErrorIs(t, dialWithin(t, time.Second, a, "b:80"), syscall.ECONNREFUSED)
		_, err := b.Listen(t.Context(), "tcp", ":80")
		require.NoError(t, err)
		require.NoError(t, dialWithin(t, time.Second, a, "b:80"))

		heal := lan.Block(memnet.Rule{To: []*memnet.Host{b}, Refuse: true})
		require.ErrorIs(t, dialWithin(t, time.Second, a, "b:80"), syscall.ECONNREFUSED)
		heal()

		heal = lan.Isolate(b)
		require.ErrorIs(t, dialWithin(t, time.Second, a, "b:80"), context.DeadlineExceeded)
		require.ErrorIs(t, dialWithin(t, time.Hour, a, "b:80"), syscall.ETIMEDOUT)
		require.NoError(t, dialWithin(t, time.Second, b, "b:80"), "a host always reaches itself")
		time.AfterFunc(2*time.Second, heal)
		require.NoError(t, dialWithin(t, 4*time.Second, a, "b:80"), "the dial is repeated")
	})
}

func TestAPartitionStallsAStreamAndHidesItsEndUntilItHeals(t *testing.T) {
	onTwoHosts(t, memnet.Link{}, func(t *testing.T, lan *memnet.Network, a, b *memnet.Host) {
		for _, size := range []int{0, 100, mib} {
			dialed, accepted := connect(t, a, b)
			time.AfterFunc(time.Minute, lan.Partition([]*memnet.Host{a}, []*memnet.Host{b}))
			assert.Equal(t, time.Minute, timed(func() { transfer(t, dialed, accepted, size) }))
		}
	})
}

func TestRulesMatchDirectionProtocolAndPort(t *testing.T) {
	type reach struct{ tcpOut, tcpBack, udpOut, udpBack bool }
	for name, test := range map[string]struct {
		rule memnet.Rule
		want reach
	}{
		"one way":      {memnet.Rule{}, reach{udpBack: true}},
		"one port":     {memnet.Rule{Port: 80}, reach{tcpBack: true, udpBack: true}},
		"another port": {memnet.Rule{Port: 81}, reach{true, true, true, true}},
		"UDP only":     {memnet.Rule{Protocol: "udp"}, reach{tcpOut: true, tcpBack: true, udpBack: true}},
	} {
		t.Run(name, func(t *testing.T) {
			onTwoHosts(t, memnet.Link{Latency: time.Millisecond}, func(t *testing.T, lan *memnet.Network, a, b *memnet.Host) {
				sockets := map[*memnet.Host]net.PacketConn{}
				for _, host := range []*memnet.Host{a, b} {
					_, err := host.Listen(t.Context(), "tcp", ":80")
					require.NoError(t, err)
					sockets[host], err = host.ListenPacket(t.Context(), "udp", ":80")
					require.NoError(t, err)
				}
				arrives := func(from, to *memnet.Host) bool {
					_, err := sockets[from].WriteTo([]byte("x"), net.UDPAddrFromAddrPort(netip.AddrPortFrom(to.Addr(), 80)))
					require.NoError(t, err)
					require.NoError(t, sockets[to].SetReadDeadline(time.Now().Add(time.Second)))
					_, _, err = sockets[to].ReadFrom(make([]byte, 1))
					return err == nil
				}
				test.rule.From = []*memnet.Host{a}
				test.rule.To = []*memnet.Host{b}
				lan.Block(test.rule)
				assert.Equal(t, test.want, reach{
					tcpOut:  dialWithin(t, time.Second, a, "b:80") == nil,
					tcpBack: dialWithin(t, time.Second, b, "a:80") == nil,
					udpOut:  arrives(a, b),
					udpBack: arrives(b, a),
				})
			})
		})
	}
}

func TestNamesResolveAndLoopbackIsPrivate(t *testing.T) {
	onTwoHosts(t, memnet.Link{}, func(t *testing.T, lan *memnet.Network, a, b *memnet.Host) {
		lan.SetName("all", a, b)
		found, err := a.LookupNetIP(t.Context(), "ip", "all")
		require.NoError(t, err)
		assert.Equal(t, []netip.Addr{a.Addr(), b.Addr()}, found)
		require.ErrorContains(t, dialWithin(t, time.Second, a, "nobody:80"), "no such host")

		_, err = b.Listen(t.Context(), "tcp", "localhost:80")
		require.NoError(t, err)
		require.NoError(t, dialWithin(t, time.Second, b, "localhost:80"))
		require.ErrorIs(t, dialWithin(t, time.Second, a, "localhost:80"), syscall.ECONNREFUSED)
		require.ErrorIs(t, dialWithin(t, time.Second, a, "b:80"), syscall.ECONNREFUSED)
		assert.Zero(t, b.Stats())
	})
}

func TestStatsCountBytesAndConnectionsByPort(t *testing.T) {
	onTwoHosts(t, memnet.Link{}, func(t *testing.T, _ *memnet.Network, a, b *memnet.Host) {
		dialed, accepted := connect(t, a, b)
		transfer(t, accepted, dialed, mib)
		socket, err := a.ListenPacket(t.Context(), "udp", ":0")
		require.NoError(t, err)
		_, err = socket.WriteTo(make([]byte, 7), net.UDPAddrFromAddrPort(netip.AddrPortFrom(b.Addr(), 53)))
		require.NoError(t, err)
		synctest.Wait()

		assert.Equal(t, memnet.Stats{BytesReceived: mib, Dialed: 1, Open: 1, PeakOpen: 1}, a.Stats(80))
		assert.Equal(t, memnet.Stats{BytesSent: 7}, a.Stats(53))
		assert.Equal(t, memnet.Stats{BytesSent: mib, BytesReceived: 7, Accepted: 1, PeakOpen: 1}, b.Stats())
		b.ResetPeaks()
		assert.Zero(t, b.Stats().PeakOpen)
	})
}

func TestAThousandHostsWithIdleConnectionsNeedNoGoroutine(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		before := runtime.NumGoroutine()
		lan := memnet.New()
		var hosts []*memnet.Host
		for i := range 1000 {
			hosts = append(hosts, lan.AddHost(fmt.Sprint("host-", i), memnet.Link{Latency: time.Millisecond}))
		}
		for i, host := range hosts {
			for step := 1; step <= 10; step++ {
				connect(t, host, hosts[(i+step)%len(hosts)])
			}
		}
		assert.Equal(t, 20, hosts[0].Stats().Open)
		assert.LessOrEqual(t, runtime.NumGoroutine(), before)
	})
}
