package schedule

import (
	"maps"
	"time"
)

const (
	// limitMemory is how long a failed trial keeps other downloads from repeating it.
	limitMemory = time.Minute
	// sameRate is the factor within which two throughputs are taken to have the same cause.
	sameRate = 1.4
)

// Peer is what the downloads of one peer share. Set its fields before the first download.
type Peer struct {
	// PeerTimeout is how long another peer may take to respond.
	PeerTimeout time.Duration
	// UpstreamConnections is the number of connections to one registry up to which downloads add more.
	UpstreamConnections int
	// MeteredUpstream forbids using upstream to speed up what the mesh has.
	MeteredUpstream bool
	// Blocked is set by the caller, at any time, while other peers' blob ports seem out of reach in general.
	// Downloads then go upstream first.
	Blocked bool

	// received counts the bytes of all downloads. Trials are judged by it, because one
	// download can also get faster by taking the link from the others.
	received int64
	// onTrial is the download whose trial is running. Two at once could not be told apart.
	onTrial *Download
	// endedAt is when a download or a retired source last ended, which lowers the throughput whatever a trial does.
	endedAt     time.Time
	connections map[string]int // by registry
	limits      map[limitKey]limit
}

type limitKey struct {
	speedup  speedup
	registry string
}

// limit records that a speedup did not help.
type limit struct {
	at time.Time
	// rate is the peer's throughput at the time. It is 0 if the source refused, which holds at any throughput.
	rate float64
}

func (p *Peer) countConnection(registry string, change int) {
	if p.connections == nil {
		p.connections = map[string]int{}
	}
	p.connections[registry] += change
	if p.connections[registry] == 0 {
		delete(p.connections, registry)
	}
}

func (p *Peer) spareConnections(registry string) int {
	return p.UpstreamConnections - p.connections[registry]
}

func (p *Peer) recordLimit(key limitKey, l limit) {
	if p.limits == nil {
		p.limits = map[limitKey]limit{}
	}
	if p.refused(l.at, key) {
		return
	}
	maps.DeleteFunc(p.limits, func(_ limitKey, old limit) bool { return l.at.Sub(old.at) >= limitMemory })
	p.limits[key] = l
}

func (p *Peer) refused(now time.Time, key limitKey) bool {
	l, found := p.limits[key]
	return found && now.Sub(l.at) < limitMemory && l.rate == 0
}

// limited reports whether a speedup has recently been refused, or has failed at about this throughput.
func (p *Peer) limited(now time.Time, key limitKey, rate float64) bool {
	l, found := p.limits[key]
	return p.refused(now, key) || found && now.Sub(l.at) < limitMemory && rate < l.rate*sameRate && l.rate < rate*sameRate
}
