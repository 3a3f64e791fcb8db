package placement

import (
	"slices"
	"time"
)

const (
	// minSettling keeps a short repair delay from moving replicas after every brief change of membership.
	minSettling = 5 * time.Second

	soonestReview = time.Second
	latestReview  = 30 * time.Second

	minRefusalLife = 10 * time.Second
	maxRefusalLife = 10 * time.Minute
)

// SettlesAt returns when replicas may move only for balance, given when the image's places last changed.
func SettlesAt(changed time.Time, repairDelay time.Duration) time.Time {
	return changed.Add(max(repairDelay, minSettling))
}

// ReviewAfter returns how long to wait before checking an image again. needyFor is how long it has needed repair.
func ReviewAfter(needyFor time.Duration) time.Duration {
	return min(max(needyFor/8, soonestReview), latestReview)
}

// RefusalLife returns how long a peer's refusal is remembered. needyFor is how long the image has needed repair.
func RefusalLife(needyFor time.Duration) time.Duration {
	return min(max(needyFor/4, minRefusalLife), maxRefusalLife)
}

// Refused records that the peer has declined a replica. outright means that displacing other images would not help.
func (c *Candidate) Refused(outright bool) {
	if c.Holding != Lacks {
		return
	}
	c.Room = 0
	if outright {
		c.Holding = Refuses
	}
}

// Sender returns the holder that sends the offers, or "" if none is responsive.
func (p Plan) Sender(responsive func(peer string) bool) string {
	if first := slices.IndexFunc(p.Senders, responsive); first >= 0 {
		return p.Senders[first]
	}
	return ""
}
