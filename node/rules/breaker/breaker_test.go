package breaker

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestOnlyATimeoutShortensTheNextOne(t *testing.T) {
	b, now := New(), time.Unix(0, 0)
	b.Failed(now, "r")
	assert.Equal(t, fullTimeout, b.Patience(now, "r"))
	b.Silent(now, "r")
	b.Failed(now, "r")
	assert.Equal(t, shortTimeout, b.Patience(now, "r"))
	assert.Equal(t, fullTimeout, b.Patience(now, "another"))
	assert.Equal(t, fullTimeout, b.Patience(now.Add(forgetAfter), "r"))
	b.Answered("r")
	assert.Equal(t, fullTimeout, b.Patience(now, "r"))
}

func TestAPauseIsForOneCredentialAndEnds(t *testing.T) {
	b, now := New(), time.Unix(0, 0)
	for retryAfter, lasts := range map[time.Duration]time.Duration{0: defaultPause, time.Minute: time.Minute, 99 * time.Hour: maxPause} {
		b.Pause(now, "r", "alice", retryAfter)
		assert.True(t, b.Paused(now.Add(lasts-1), "r", "alice"))
		assert.False(t, b.Paused(now.Add(lasts), "r", "alice"))
		assert.False(t, b.Paused(now, "r", "bob"))
	}
	b.Resume("r", "alice")
	assert.False(t, b.Paused(now, "r", "alice"))
}
