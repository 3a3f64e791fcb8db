package download

import (
	"context"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/linkspeed"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// sampleFor is how long a download must have waited for a peer's bytes before their rate is judged.
	sampleFor = 1500 * time.Millisecond
	// fastTransfer is the rate, in bytes a second, above which no link is called slow.
	fastTransfer = 32 << 20
	// compareEvery is the least time between two comparisons of one download with one peer.
	compareEvery = 10 * time.Second
	// compareTimeout is long because the call queues behind a blob on a link that may be slow.
	compareTimeout = 10 * time.Second
	// minBacklog is how far a sender must be ahead. Otherwise the rate is that of its own source.
	minBacklog = 500 * time.Millisecond
)

// slowTransfer is what the receiver of a slow transfer tells its sender.
type slowTransfer struct {
	Key coordinator.Key `cbor:"Key"`
	// Offset is the first byte that the receiver lacks.
	Offset int64 `cbor:"Offset"`
	// Rate is in bytes a second.
	Rate     int64          `cbor:"Rate"`
	Receiver linkspeed.Load `cbor:"Receiver"`
}

// senderState is the sender's answer.
type senderState struct {
	// Backlog means that it has had more bytes to send.
	Backlog bool           `cbor:"Backlog"`
	Sender  linkspeed.Load `cbor:"Sender"`
}

var compareCall = mesh.Method[slowTransfer, senderState]{Name: "blob.speed", Patience: compareTimeout}

// SlowLink reports whether this peer's link has lately been found much slower than another peer's.
func (e *Engine) SlowLink() (linkspeed.Finding, bool) { return e.link.Slow(time.Now()) }

// samples measures the rate at which each peer sends a download's bytes. Only the time spent
// waiting for the peer counts, so that a slow disk or runtime is not taken for a slow link.
type samples struct {
	mu     sync.Mutex
	byPeer map[string]*sample
}

type sample struct {
	bytes    int64
	waited   time.Duration
	resumeAt time.Time // reads are not counted before this time
}

// add counts one read. It returns the peer's rate when it is time to compare that.
func (s *samples) add(now time.Time, peer string, bytes int, waited time.Duration) (rate int64, due bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byPeer == nil {
		s.byPeer = map[string]*sample{}
	}
	if s.byPeer[peer] == nil {
		s.byPeer[peer] = &sample{}
	}
	current := s.byPeer[peer]
	if now.Before(current.resumeAt) {
		return 0, false
	}
	current.bytes += int64(bytes)
	current.waited += waited
	if current.waited < sampleFor {
		return 0, false
	}
	rate = int64(float64(current.bytes) / current.waited.Seconds())
	*current = sample{resumeAt: now.Add(compareEvery - sampleFor)}
	return rate, rate < fastTransfer
}

// noteRead measures a read from a peer, and has both ends judge their links if the transfer is slow.
func (d *download) noteRead(now time.Time, peer string, bytes int, waited time.Duration) {
	rate, due := d.samples.add(now, peer, bytes, waited)
	if !due {
		return
	}
	e := d.engine
	request := slowTransfer{Key: d.want.key(), Offset: d.spool.State().Offset, Rate: rate}
	request.Receiver = e.link.Load(now, linkspeed.Receiving)
	e.workers.Go(func() {
		answer, err := mesh.Call(e.ctx, e.cfg.Mesh, peer, compareCall, request)
		if err == nil && answer.Backlog {
			e.link.Compare(time.Now(), peer, rate, e.link.Load(time.Now(), linkspeed.Receiving), answer.Sender)
		}
	})
}

func (e *Engine) answerSlowTransfer(ctx context.Context, from mesh.Member, slow slowTransfer) (senderState, error) {
	progress, err := e.answerProgress(ctx, from, slow.Key)
	state := senderState{
		Backlog: float64(progress.Available-slow.Offset) > float64(slow.Rate)*minBacklog.Seconds(),
		Sender:  e.link.Load(time.Now(), linkspeed.Sending),
	}
	if state.Backlog {
		e.link.Compare(time.Now(), from.Name, slow.Rate, state.Sender, slow.Receiver)
	}
	return state, err
}
