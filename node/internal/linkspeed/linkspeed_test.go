package linkspeed

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

const mib = 1 << 20

func start() time.Time { return time.Unix(1e9, 0) }

func TestOnlyTheSlowEndOfATransferIsBlamed(t *testing.T) {
	for name, c := range map[string]struct {
		own, theirs Load
		slow        bool
	}{
		"the other end has been fast":          {Load{mib, 1}, Load{50 * mib, 1}, true},
		"this end has been idle":               {Load{0, 1}, Load{50 * mib, 1}, true},
		"this end has been fast":               {Load{50 * mib, 1}, Load{mib, 1}, false},
		"both have been fast":                  {Load{20 * mib, 1}, Load{100 * mib, 1}, false},
		"neither has been fast":                {Load{mib, 1}, Load{3 * mib, 1}, false},
		"the other end shares its link":        {Load{mib, 1}, Load{20 * mib, 20}, false},
		"this end shares its link":             {Load{0, 20}, Load{20 * mib, 1}, false},
		"this end has been a third as fast":    {Load{3 * mib, 1}, Load{9 * mib, 1}, false},
		"it is slow even for a link it shares": {Load{6 * mib, 6}, Load{60 * mib, 6}, true},
	} {
		var m Meter
		m.Compare(start(), "other", mib, c.own, c.theirs)
		_, slow := m.Slow(start())
		assert.Equal(t, c.slow, slow, name)
	}
}

func TestAFindingEndsWithAFastDownloadOrWithTime(t *testing.T) {
	var m Meter
	m.Compare(start(), "other", mib, Load{mib, 1}, Load{40 * mib, 1})
	m.Received(start(), mib)
	finding, slow := m.Slow(start().Add(findingLifetime - time.Second))
	assert.True(t, slow)
	assert.Equal(t, Finding{Peer: "other", PeerRate: 40 * mib, Rate: mib}, finding)
	_, slow = m.Slow(start().Add(findingLifetime))
	assert.False(t, slow)

	m.Received(start(), 5*mib)
	_, slow = m.Slow(start())
	assert.False(t, slow)
}

func TestLoadCoversTenSeconds(t *testing.T) {
	var m Meter
	for range 3 {
		m.Opened(Receiving)
	}
	m.Received(start(), 2*mib)
	m.Closed(start(), Receiving)
	m.Closed(start(), Receiving)
	m.Received(start().Add(5*time.Second), mib)

	assert.Equal(t, Load{8 * mib, 3}, m.Load(start().Add(9*time.Second), Receiving))
	assert.Equal(t, Load{8 * mib, 0}, m.Load(start().Add(9*time.Second), Sending))
	assert.Equal(t, Load{4 * mib, 1}, m.Load(start().Add(11*time.Second), Receiving))
}
