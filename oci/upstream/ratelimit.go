package upstream

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"
	"time"
)

const (
	// unknownWindow is how long a rate limit is believed when its registry names no window.
	unknownWindow = time.Hour
	maxWindow     = 24 * time.Hour
)

// RateLimit is what a registry has said of its quota.
type RateLimit struct {
	// Limit and Window are 0 where it did not say.
	Remaining, Limit int64
	Window           time.Duration
}

type heardLimit struct {
	RateLimit
	user  string
	until time.Time
}

// RateLimit returns the registry's word to the login that has the least left, while that can still be true.
// If the node's server for the registry has told nothing, it is the word of the first of the node's other Hosts that has.
func (c *Client) RateLimit(registry string) (RateLimit, bool) {
	var origins []*origin
	if route := c.node.of(registry); route != nil {
		origins = append(origins, route.server.origin)
		for _, host := range route.mirrors {
			origins = append(origins, host.origin)
		}
	} else if known, ok := c.origins.Peek(hostOf(registry)); ok {
		origins = append(origins, known)
	}
	for _, known := range origins {
		if heard := known.rateLimit.Load(); heard != nil && time.Now().Before(heard.until) {
			return heard.RateLimit, true
		}
	}
	return RateLimit{}, false
}

func (o *origin) noteRateLimit(header http.Header, user string, now time.Time) {
	limit, told := parseRateLimit(header)
	if !told {
		return
	}
	if old := o.rateLimit.Load(); old == nil || old.user == user || limit.Remaining <= old.Remaining || now.After(old.until) {
		o.rateLimit.Store(&heardLimit{limit, user, now.Add(cmp.Or(limit.Window, unknownWindow))})
	}
}

func parseRateLimit(header http.Header) (RateLimit, bool) {
	for _, prefix := range []string{"Ratelimit-", "X-Ratelimit-"} {
		if remaining, window, ok := parseQuota(header.Get(prefix + "Remaining")); ok {
			limit, limitWindow, _ := parseQuota(header.Get(prefix + "Limit"))
			return RateLimit{Remaining: remaining, Limit: limit, Window: cmp.Or(window, limitWindow)}, true
		}
	}
	return RateLimit{}, false
}

// parseQuota reads "76", or "76;w=21600" with a window in seconds. Of a list it takes the first.
func parseQuota(value string) (count int64, window time.Duration, ok bool) {
	value, _, _ = strings.Cut(value, ",")
	number, parameters, _ := strings.Cut(value, ";")
	count, err := strconv.ParseInt(strings.TrimSpace(number), 10, 64)
	if err != nil || count < 0 {
		return 0, 0, false
	}
	for parameter := range strings.SplitSeq(parameters, ";") {
		if text, found := strings.CutPrefix(strings.TrimSpace(parameter), "w="); found {
			seconds, _ := strconv.ParseUint(text, 10, 32) // 0 for nonsense
			window = min(time.Duration(seconds)*time.Second, maxWindow)
		}
	}
	return count, window, true
}
