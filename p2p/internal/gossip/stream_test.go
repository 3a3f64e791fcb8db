package gossip

import (
	"encoding/binary"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
)

// announce opens a stream, and sends only the header of an encrypted message of that size.
func announce(t *testing.T, from *memnet.Host, to *peer, size uint32) net.Conn {
	const encrypted = 10
	conn, err := from.Dial(t.Context(), to.Address().String(), nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = conn.Write(binary.BigEndian.AppendUint32([]byte{encrypted}, size))
	require.NoError(t, err)
	return conn
}

func TestOnlyAFewExchangesAreReadAtOnceAndPingsDoNotWait(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		l.network.Block(memnet.Rule{Protocol: "udp"}) // so that probes use streams
		peers := l.form("n", 2, setup{})
		crowd := l.network.AddHost("crowd", memnet.Link{})
		const refused = 10
		for range 10 {
			start := time.Now()
			lasted := make(chan time.Duration)
			for range exchangesAtOnce + maxWaiting + refused {
				conn := announce(t, crowd, peers[0], 1<<20)
				go func() {
					began := time.Now()
					_, _ = io.Copy(io.Discard, conn)
					lasted <- time.Since(began).Round(time.Second)
				}()
			}
			counts := map[time.Duration]int{}
			for range exchangesAtOnce + maxWaiting + refused {
				counts[<-lasted]++
			}
			require.Less(t, time.Since(start), streamTimeout+time.Second)
			require.LessOrEqual(t, counts[streamTimeout], exchangesAtOnce, "these were read")
			require.GreaterOrEqual(t, counts[0], refused)
			require.Zero(t, peers[1].memberlist.GetHealthScore(), "a probe failed")
		}
		late := l.start("late", setup{seeds: []string{"n0"}})
		l.await(time.Second, "a join has its turn", func() bool { return peers[0].sees(late).State.Live() })
	})
}

func TestTheTimeoutOfAStreamGrowsWithItsSize(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		const size = 1 << 20
		p := l.start("n", setup{})
		slow := l.network.AddHost("slow", memnet.Link{Bandwidth: size / 6})
		conn := announce(t, slow, p, size)
		start := time.Now()
		_, err := conn.Write(make([]byte, size))
		require.NoError(t, err)
		reply, _ := io.ReadAll(conn)
		assert.NotEmpty(t, reply)
		assert.Greater(t, time.Since(start), streamTimeout+2*time.Second, "it was cut off")
	})
}
