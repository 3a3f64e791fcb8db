package memnet

import (
	"net/netip"
	"slices"
	"time"
)

// Link connects a host to the network. The zero Link is instant and unlimited.
type Link struct {
	// Latency is one way, between the host and the network. Traffic between two hosts takes the sum of theirs.
	Latency time.Duration
	// Bandwidth is in bytes a second, for each direction, and is shared by all of the host's traffic. 0 is unlimited.
	Bandwidth int64
}

// SetLink changes the host's link, for the traffic that is sent from now on.
func (h *Host) SetLink(link Link) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.link = link
}

func (h *Host) latency() time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.link.Latency
}

// Stats counts a host's traffic with other hosts. What a Rule drops is not counted.
type Stats struct {
	// BytesSent and BytesReceived are the payloads of streams and packets, counted when they are sent.
	BytesSent, BytesReceived int64
	// Dialed and Accepted count established connections, and Open those of them that this host has not closed.
	Dialed, Accepted, Open int
	// PeakOpen is the highest Open since ResetPeaks. For several ports it is the sum of each one's highest.
	PeakOpen int
}

// Stats returns the totals for the given ports, or for all ports if none is given.
// A connection counts, at both ends, under the port that was dialled. A packet counts under its destination port.
func (h *Host) Stats(ports ...uint16) Stats {
	h.mu.Lock()
	defer h.mu.Unlock()
	var total Stats
	for port, stats := range h.stats {
		if len(ports) == 0 || slices.Contains(ports, port) {
			total.BytesSent += stats.BytesSent
			total.BytesReceived += stats.BytesReceived
			total.Dialed += stats.Dialed
			total.Accepted += stats.Accepted
			total.Open += stats.Open
			total.PeakOpen += stats.PeakOpen
		}
	}
	return total
}

// ResetPeaks sets PeakOpen to the number of connections that are open now.
func (h *Host) ResetPeaks() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, stats := range h.stats {
		stats.PeakOpen = stats.Open
	}
}

// count calls change with the host's lock held.
func (h *Host) count(port uint16, change func(*Stats)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	stats := h.stats[port]
	if stats == nil {
		stats = &Stats{}
		h.stats[port] = stats
	}
	change(stats)
	stats.PeakOpen = max(stats.PeakOpen, stats.Open)
}

// queue is one direction of a link.
type queue struct{ busyUntil time.Time }

// reserve returns when the link has carried size more bytes. A transmission with priority uses
// capacity like any other but goes to the front, as a small message does under fair queueing.
func (q *queue) reserve(now time.Time, size int, bandwidth int64, priority bool) time.Time {
	if bandwidth == 0 {
		return now
	}
	duration := time.Duration(size) * time.Second / time.Duration(bandwidth)
	q.busyUntil = later(q.busyUntil, now).Add(duration)
	if priority {
		return now.Add(duration)
	}
	return q.busyUntil
}

type endpoint struct {
	host    *Host
	address netip.AddrPort
}

// route is one direction between two endpoints.
type route struct {
	from, to endpoint
	// port is the one under which the traffic is counted.
	port uint16
}

func (r route) local() bool     { return r.from.host == r.to.host }
func (r route) reversed() route { return route{from: r.to, to: r.from, port: r.port} }

func (r route) latency() time.Duration {
	if r.local() {
		return 0
	}
	return r.from.host.latency() + r.to.host.latency()
}

// carry charges both hosts for size bytes, and returns when those arrive.
func (r route) carry(size int, priority bool) time.Time {
	now := time.Now()
	if r.local() {
		return now
	}
	from, to := r.from.host, r.to.host
	var sent, received time.Time
	from.count(r.port, func(stats *Stats) {
		stats.BytesSent += int64(size)
		sent = from.up.reserve(now, size, from.link.Bandwidth, priority)
	})
	to.count(r.port, func(stats *Stats) {
		stats.BytesReceived += int64(size)
		received = to.down.reserve(now, size, to.link.Bandwidth, priority)
	})
	return later(sent, received).Add(r.latency())
}
