package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/sim/internal/flow"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

// A peer forwards a blob in pieces. On a slow link it forwards what it has after a pause, but at least one TLS record.
const (
	pieceSize  = 64 << 10
	recordSize = 16 << 10
	piecePause = 10 * time.Millisecond
)

// upstream is the registry.
type upstream struct {
	link  *flow.Link
	state scenario.UpstreamState
	// troubleAt is when it last came back, or refused a manifest.
	troubleAt time.Duration
	manifests int
	// counted is how many manifests the rate limit has counted since its window opened at windowAt.
	counted  int
	windowAt time.Duration
}

func (w *world) upstreamFor(n *node) scenario.UpstreamState {
	if n.offline {
		return scenario.Silent
	}
	return w.upstream.state
}

// requestTime returns how long one request to upstream takes: a round trip for a token or a redirect, and one for the request.
func (w *world) requestTime() time.Duration { return 4 * w.scenario.Upstream.Latency }

// rateLimit applies upstream's rate limit, which counts only manifests. It returns 0, or how long to wait.
func (w *world) rateLimit(b *blob) (retryAfter time.Duration) {
	if !b.manifest {
		return 0
	}
	u := &w.upstream
	limit := w.scenario.Upstream.Limit
	if limit.Count > 0 {
		if u.counted == 0 || w.now() >= u.windowAt+limit.Per {
			u.counted = 0
			u.windowAt = w.now()
		}
		if float64(u.counted+1) > limit.Count {
			u.troubleAt = w.now()
			return u.windowAt + limit.Per - w.now()
		}
	}
	u.counted++
	u.manifests++
	return 0
}

// transfer is one blob on its way to a node.
type transfer struct {
	flow.Flow
	// from is nil for upstream, and the same as to for a read of the node's own disk.
	from, to *node
	// broken is called when the source is lost. timesOut means that the connection hangs instead of being reset.
	broken func(timesOut bool)
	// closed, if set, is called when the transfer ends in any way.
	closed func()
	open   bool
}

// begin adds the links and meters between the transfer's ends, and starts it.
func (w *world) begin(t *transfer) {
	from, to := t.from, t.to
	t.Links = append(t.Links, to.disk)
	switch from {
	case to:
	case nil:
		t.Links = append(t.Links, w.upstream.link, to.zone.in, to.down)
		t.Meters = []*flow.Meter{&w.moved, &w.fromUpstream}
	default:
		t.Links = append(t.Links, from.up, to.down)
		t.Meters = []*flow.Meter{&w.moved}
		if t.From == nil { // bytes that are just arriving come from memory
			t.Links = append(t.Links, from.disk)
		}
		if from.zone != to.zone {
			t.Links = append(t.Links, from.zone.out, to.zone.in)
			t.Meters = append(t.Meters, &w.crossZone)
		}
		t.Delay = w.hop(from, to)
	}
	done := t.Done
	t.Done = func() {
		w.close(t)
		done()
	}
	if len(w.transfers) > 2*w.open+64 {
		w.transfers = slices.DeleteFunc(w.transfers, func(t *transfer) bool { return !t.open })
	}
	t.open = true
	w.open++
	w.transfers = append(w.transfers, t)
	w.network.Open(&t.Flow)
	w.trace.wake()
}

// hop returns how far a child lags behind a parent that is still downloading.
func (w *world) hop(from, to *node) time.Duration {
	send := func(bytes float64) time.Duration {
		return time.Duration(bytes / min(from.up.Rate, to.down.Rate) * float64(time.Second))
	}
	return w.latency(from, to) + w.scenario.Model.Relay + min(send(pieceSize), send(recordSize)+piecePause)
}

// close ends a transfer, which may be nil or closed.
func (w *world) close(t *transfer) {
	if t == nil || !t.open {
		return
	}
	t.open = false
	w.open--
	w.activeAt = w.now()
	w.network.Close(&t.Flow)
	if t.closed != nil {
		t.closed()
	}
}

// breakTransfers ends the transfers whose two ends can no longer reach each other.
func (w *world) breakTransfers() {
	for _, t := range slices.Clone(w.transfers) {
		switch {
		case !t.open:
		case !t.to.running:
			w.close(t)
		case t.from == nil && w.upstreamFor(t.to) != scenario.Up:
			w.close(t)
			t.broken(w.upstreamFor(t.to) == scenario.Silent)
		case t.from != nil && !t.to.reaches(t.from):
			w.close(t)
			t.broken(!refuses(t.from, t.to))
		}
	}
}

// refuses reports whether a call to a node fails at once.
func refuses(callee, caller *node) bool { return callee.refusing && callee.side == caller.side }

// readDisk simulates a runtime reading a blob that its node already stores.
func (w *world) readDisk(n *node, b *blob, done func()) {
	if n.disk == nil || b.manifest {
		w.after(n, 0, done)
		return
	}
	w.begin(&transfer{Flow: flow.Flow{Into: &flow.Buffer{Size: b.size}, Done: done}, from: n, to: n})
}
