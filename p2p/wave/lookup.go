package wave

import "time"

const (
	// Successors is how many coordinators are tried before a peer acts as its own coordinator.
	Successors = 2
	// LookupPatience is the timeout of a DHT lookup, and so the longest delay that the DHT adds for a blob that no peer has.
	LookupPatience = 80 * time.Millisecond
	// EnoughHolders ends a lookup early, because a tree needs only a few chains.
	EnoughHolders = 8

	// minAnnounced keeps small items out of the DHT: announcing one moves more bytes than it has, and records find them.
	minAnnounced = 16 << 10
	// progressTimeoutFactor lengthens the timeout of a report from a download that has a source.
	// Nothing waits for such a report, and turning to a second coordinator can cause a second download.
	progressTimeoutFactor = 4
)

// Patience returns the timeout for sending this report, given the usual one.
func (r Report) Patience(usual time.Duration) time.Duration {
	if r.State == Following || r.State == Leading {
		return usual * progressTimeoutFactor
	}
	return usual
}

// NeedsLookup adds a report's hints to the tree, and says whether to look for holders in the DHT before calling Advise.
func (w *Wave) NeedsLookup(now time.Time, r Report) bool {
	if r.State != Seeking {
		return false
	}
	w.AddHolders(now, r.Hints)
	return WorthAnnouncing(r.Size) && !w.hasSource(append([]string{r.Peer}, r.Avoid...))
}

// WorthAnnouncing reports whether blobs of this size are looked for in the DHT.
func WorthAnnouncing(size int64) bool { return size >= minAnnounced }
