package schedule

import (
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	mib  = 1 << 20
	tick = 5 * time.Millisecond
)

var errRefused = errors.New("refused")

// host is a source in a world. Its rates are in bytes a second, and 0 is no limit.
type host struct {
	rate, connectionRate float64
	response             Response
	// silent hosts accept requests and send nothing. progress is their answer when asked.
	silent      bool
	progress    Progress
	progressErr error
	// refusal, unless it is nil, fails the requests beyond the first maxOpen at a time.
	refusal error
	maxOpen int

	sent           int64
	requests, peak int
}

type flow struct {
	source string
	offset int64
	end    int64
}

// world carries out one download's actions at once, and moves its bytes in steps of one tick.
type world struct {
	t        *testing.T
	now      time.Time
	peer     *Peer
	download *Download
	// link is the rate of the downloading peer's own link.
	link  float64
	hosts map[string]*host
	// holders are offered in this order by the coordinator. found is the result of a search.
	holders, found []string
	flows          map[ID]*flow
	reports        []wave.Report
	failure        error
	// wake is when the download has asked to be stepped, and is in the past after an event.
	wake time.Time
}

func newWorld(t *testing.T, hosts map[string]*host, holders ...string) *world {
	return &world{
		t: t, now: time.Unix(0, 0), hosts: hosts, holders: holders, link: 1e12,
		peer: &Peer{PeerTimeout: 400 * time.Millisecond, UpstreamConnections: 8},
	}
}

func (w *world) begin(size int64, adjust ...func(*Config)) {
	cfg := Config{Registry: "registry.example", Size: size, Span: Range{End: size}}
	for _, change := range adjust {
		change(&cfg)
	}
	w.download = w.peer.NewDownload(w.now, cfg)
	w.flows = map[ID]*flow{}
	w.wake = w.now
}

// finish returns how long the rest of the download takes, and checks that it leaves nothing counted against the peer.
func (w *world) finish() time.Duration {
	w.t.Helper()
	took := w.runUntil(func() bool { return w.download.Done() || w.failure != nil })
	w.download.Close()
	require.Empty(w.t, w.peer.connections)
	require.Nil(w.t, w.peer.onTrial)
	return took
}

func (w *world) runFor(d time.Duration) {
	w.t.Helper()
	end := w.now.Add(d)
	w.runUntil(func() bool { return !w.now.Before(end) })
}

func (w *world) runUntil(done func() bool) time.Duration {
	w.t.Helper()
	start := w.now
	for !done() {
		require.Less(w.t, w.now.Sub(start), 10*time.Minute, "the download is stuck at %d", w.download.Offset())
		for !w.wake.IsZero() && !w.wake.After(w.now) {
			var actions []Action
			actions, w.wake = w.download.Step(w.now)
			for _, action := range actions {
				w.perform(action)
				w.wake = w.now
			}
		}
		w.now = w.now.Add(tick)
		w.moveBytes()
	}
	return w.now.Sub(start)
}

func (w *world) perform(action Action) {
	switch a := action.(type) {
	case Open:
		w.open(a)
	case Cancel:
		delete(w.flows, a.ID)
	case Report:
		w.reports = append(w.reports, a.Report)
		w.download.Advised(w.now, a.ID, w.advise(a.Report), nil)
	case Ask:
		w.download.Answered(w.now, a.ID, w.hosts[a.Peer].progress, w.hosts[a.Peer].progressErr)
	case Search:
		w.download.Found(w.now, a.ID, w.found)
	case Fail:
		w.failure = a.Err
	}
}

func (w *world) advise(r wave.Report) wave.Advice {
	advice := wave.Advice{Ticket: wave.Ticket{Zone: 1}}
	usable := slices.DeleteFunc(slices.Clone(w.holders), func(name string) bool { return slices.Contains(r.Avoid, name) })
	switch {
	case r.State == wave.Leading || len(usable) == 0:
		advice.Lease = r.State != wave.Following
	case r.State == wave.Following && !slices.Contains(usable, r.Parent):
	default:
		advice.Parent = usable[0]
		advice.UseUpstream = r.Slow
		copy(advice.Spare[:], usable[1:])
	}
	return advice
}

func (w *world) open(a Open) {
	w.t.Helper()
	require.Positive(w.t, a.Range.Len())
	start := a.Range.Start
	require.True(w.t, start%ChunkSize == 0 || w.download.have.EndOfRun(start-1) >= start, "%d would leave a gap in its chunk", start)
	h := w.hosts[a.Source]
	h.requests++
	if h.refusal != nil && w.openTo(a.Source) >= h.maxOpen {
		w.download.Ended(w.now, a.ID, h.refusal)
		return
	}
	w.flows[a.ID] = &flow{source: a.Source, offset: start, end: a.Range.End}
	h.peak = max(h.peak, w.openTo(a.Source))
	w.download.Opened(w.now, a.ID, h.response)
}

func (w *world) openTo(source string) (n int) {
	for _, f := range w.flows {
		if f.source == source {
			n++
		}
	}
	return n
}

func (w *world) moveBytes() {
	rates := map[ID]float64{}
	var total float64
	for _, id := range slices.Sorted(maps.Keys(w.flows)) {
		f := w.flows[id]
		h := w.hosts[f.source]
		if h.silent {
			continue
		}
		rates[id] = w.link
		if h.rate > 0 {
			rates[id] = min(rates[id], h.rate/float64(w.openTo(f.source)))
		}
		if h.connectionRate > 0 {
			rates[id] = min(rates[id], h.connectionRate)
		}
		total += rates[id]
	}
	for _, id := range slices.Sorted(maps.Keys(rates)) {
		w.deliver(id, bytesIn(rates[id]*min(1, w.link/total), tick))
	}
}

func (w *world) deliver(id ID, count int64) {
	f := w.flows[id]
	count = min(max(count, 1), f.end-f.offset)
	w.hosts[f.source].sent += count
	if s := w.download.sourceOf(id); s != nil && s.transfer.firstByteAt.IsZero() {
		w.wake = w.now
	}
	f.offset += count
	f.end = w.download.Received(w.now, id, f.offset)
	if f.offset >= f.end {
		w.end(id, nil)
	}
}

func (w *world) end(id ID, err error) {
	delete(w.flows, id)
	w.download.Ended(w.now, id, err)
	w.wake = w.now
}

func (w *world) wait(readers ...Range) {
	w.download.SetWaiting(readers)
	w.wake = w.now
}

func holder(rate float64) *host {
	return &host{rate: rate, response: Response{Complete: true, Ranges: true}}
}
