package fetch

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// errMoved ends a transfer through no fault of its source.
var errMoved = errors.New("moved to another source")

// feed reads one item from the mesh or upstream, changing source as often as it must.
// One goroutine reads; a watcher and a reporter run beside it for each source.
type feed struct {
	*Fetcher
	want Request
	// download is nil when the bytes only pass through.
	download *download
	ctx      context.Context
	cancel   context.CancelFunc

	// urgent is done once a runtime waits for these bytes, and flowing once some have come.
	urgent, flowing    context.Context
	hurry, markFlowing context.CancelFunc

	offset       atomic.Int64
	fromUpstream atomic.Bool
	// blockedSince is when the present wait for the source began, in nanoseconds, or 0.
	blockedSince atomic.Int64

	source       *source
	parents      []string // that have delivered
	usedUpstream bool
	bodies       []*upstream.Body // that upstream has opened
	lastProgress time.Time
	searches     int      // since the last progress
	found        []string // by a search, and not yet tried
	unfit        []string // their copies cannot be used

	mu     sync.Mutex
	ticket wave.Ticket
	avoid  []string
	parent string // the last one
	unable error  // upstream's failure, for a download that goes on behind others
	next   string // advised by the coordinator in place of parent
}

// source is one open transfer.
type source struct {
	peer    string // "" for upstream
	from    int64
	body    io.ReadCloser
	ctx     context.Context
	cancel  context.CancelCauseFunc
	helpers sync.WaitGroup
	// doubtful is set when upstream has not shown that its response is this item.
	doubtful bool
}

func (f *Fetcher) newFeed(ctx context.Context, want Request, d *download) *feed {
	fd := &feed{Fetcher: f, want: want, download: d, lastProgress: time.Now()}
	fd.ctx, fd.cancel = context.WithCancel(ctx)
	fd.urgent, fd.hurry = context.WithCancel(context.Background())
	fd.flowing, fd.markFlowing = context.WithCancel(context.Background())
	if !want.Background {
		fd.hurry()
	}
	if liars, found := f.liars.Peek(want.key()); found {
		f.liars.Remove(want.key()) // some of them may be innocent
		fd.avoid, fd.unfit = slices.Clone(liars), slices.Clone(liars)
	}
	return fd
}

func (fd *feed) background() bool { return fd.urgent.Err() == nil }

func (fd *feed) kind() metrics.Source {
	if fd.fromUpstream.Load() {
		return metrics.Upstream
	}
	return metrics.Peer
}

func (fd *feed) Read(p []byte) (int, error) {
	for {
		if fd.source == nil {
			if err := fd.connect(); err != nil {
				return 0, err
			}
		}
		fd.blockedSince.Store(time.Now().UnixNano())
		n, err := fd.source.body.Read(p)
		fd.blockedSince.Store(0)
		if n > 0 {
			fd.delivered(n)
			return n, nil // an error comes again with the next read
		}
		if err != nil {
			if err := fd.lost(err); err != nil {
				return 0, err
			}
		}
	}
}

func (fd *feed) delivered(n int) {
	s := fd.source
	if fd.offset.Add(int64(n))-int64(n) == s.from {
		fd.fromUpstream.Store(s.peer == "")
		if fd.usedUpstream = fd.usedUpstream || s.peer == ""; s.peer != "" && !slices.Contains(fd.parents, s.peer) {
			fd.parents = append(fd.parents, s.peer)
		}
		// A page must not unlock the bytes that an earlier download has left. Readers then wait for the digest.
		if !s.doubtful || fd.download == nil || fd.download.resumed == 0 || fd.want.Item.Verified {
			fd.markFlowing()
		}
	}
	fd.lastProgress, fd.searches = time.Now(), 0
	fd.Metrics.Fetched[fd.kind()].Add(float64(n))
	switch {
	case !fd.background():
		fd.pacer.noteForeground()
	case s.peer == "":
		fd.pacer.wait(fd.ctx, fd.pacer.upstream, n, fd.urgent.Done())
	default:
		fd.pacer.wait(fd.ctx, fd.pacer.down, n, fd.urgent.Done())
	}
}

// lost deals with the end of a source. It returns an error when there is no other.
func (fd *feed) lost(err error) error {
	s := fd.source
	if cause := context.Cause(s.ctx); cause != nil {
		err = cause
	}
	fd.disconnect()
	if fd.ctx.Err() != nil {
		return context.Cause(fd.ctx)
	}
	fd.Metrics.SourceChanges.Inc()
	if s.peer == "" {
		if errors.Is(err, errMoved) {
			return nil
		}
		return fd.upstreamFailed(fd.upstreamError(err))
	}
	fd.Log.Debug("lost a parent", "digest", fd.want.Item.Digest, "peer", s.peer, "offset", fd.offset.Load(), "cause", err)
	// A parent that has delivered gets another chance: giving up on the only one would mean a second download.
	if !errors.Is(err, errMoved) && (errors.Is(err, errSilent) || fd.offset.Load() == s.from) {
		fd.shun(s.peer)
	}
	return nil
}

func (fd *feed) shun(peer string) {
	fd.mu.Lock()
	defer fd.mu.Unlock()
	if !slices.Contains(fd.avoid, peer) {
		fd.avoid = append(fd.avoid, peer)
	}
}

func (fd *feed) disconnect() {
	if s := fd.source; s != nil {
		s.cancel(errMoved)
		if s.body != nil {
			_ = s.body.Close()
		}
		s.helpers.Wait()
		fd.source = nil
	}
}

// finish tells the coordinator how the download ended.
func (fd *feed) finish(state wave.State) (advice wave.Advice) {
	if s := fd.source; s != nil && fd.offset.Load() == fd.want.Item.Size {
		// Reading the end of the body frees its connection for the next blob.
		stop := time.AfterFunc(fd.PeerTimeout, func() { s.cancel(errMoved) })
		_, _ = s.body.Read(make([]byte, 1))
		stop.Stop()
	}
	fd.disconnect()
	if fd.download != nil && fd.ctx.Err() == nil {
		advice, _ = fd.report(fd.ctx, state) // a silent member is forgotten anyway
	}
	return advice
}

func (fd *feed) close() {
	fd.disconnect()
	fd.cancel()
}

func (fd *feed) currentTicket() wave.Ticket {
	fd.mu.Lock()
	defer fd.mu.Unlock()
	return fd.ticket
}

func (fd *feed) sourceNames() []string {
	var names []string
	for _, peer := range fd.parents {
		names = append(names, "peer "+peer)
	}
	if fd.usedUpstream || names == nil {
		names = append(names, fd.want.Repo.Registry)
	}
	return names
}
