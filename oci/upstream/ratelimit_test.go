package upstream

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRateLimitHeaders(t *testing.T) {
	for _, tc := range []struct {
		prefix, remaining, limit string
		want                     *RateLimit
	}{
		{"ratelimit-", "76;w=21600", "100;w=21600", &RateLimit{76, 100, 6 * time.Hour}},
		{"X-RateLimit-", "0", "", &RateLimit{}},
		{"RateLimit-", " 5 ; burst=2", "10; w=60, 1000;w=3600", &RateLimit{5, 10, time.Minute}},
		{"RateLimit-", "5;w=99999999999999", "many", &RateLimit{5, 0, maxWindow}},
		{"RateLimit-", "-1", "100", nil},
		{"RateLimit-", "<b>", "100", nil},
		{"RateLimit-", "", "100", nil},
	} {
		header := http.Header{}
		header.Set(tc.prefix+"Remaining", tc.remaining)
		header.Set(tc.prefix+"Limit", tc.limit)
		got, told := parseRateLimit(header)
		if assert.Equal(t, tc.want != nil, told, tc.remaining) && told {
			assert.Equal(t, *tc.want, got)
		}
	}
}

func TestTheRateLimitIsThatOfTheCredentialWithTheLeastLeft(t *testing.T) {
	client, repo := scripted(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("RateLimit-Remaining", "7;w=60")
		sendManifest(w)
	})
	_, known := client.RateLimit(repo.Registry)
	assert.False(t, known)
	_, err := client.Resolve(t.Context(), repo, anonymous, "v1")
	require.NoError(t, err)

	host, _ := client.hostStates.Peek(repo.Registry)
	after := func(user, remaining string, later time.Duration) int64 {
		host.recordRateLimit(http.Header{"Ratelimit-Remaining": {remaining}}, user, time.Now().Add(later))
		limit, _ := client.RateLimit(repo.Registry)
		return limit.Remaining
	}
	assert.EqualValues(t, 7, after("ann", "5000", 0))
	assert.EqualValues(t, 100, after("", "100;w=60", 0), "the same login has been refilled")
	assert.EqualValues(t, 4999, after("ann", "4999", 2*time.Minute), "the other's window has passed")
	assert.Zero(t, after("ann", "4998", -2*unknownWindow), "that is too old to be true")
}
