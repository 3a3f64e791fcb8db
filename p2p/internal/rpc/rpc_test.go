package rpc

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTimeoutsGrowWithSlowResponsesAndShrinkAgain(t *testing.T) {
	const timeout = 400 * time.Millisecond
	var l latency
	now := time.Unix(1e9, 0)
	l.record(now, 3*time.Second, time.Minute)
	assert.Equal(t, timeout, l.extend(now, timeout))
	l.record(now, 300*time.Millisecond, timeout)
	assert.Equal(t, 1200*time.Millisecond, l.extend(now, timeout))
	assert.Equal(t, timeout, l.extend(now.Add(4*time.Second), timeout))
}

func FuzzFrame(f *testing.F) {
	frame, err := encodeFrame(envelope{Method: "ping", Body: []byte{0xa0}})
	require.NoError(f, err)
	f.Add(frame)
	f.Add([]byte{0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, data []byte) {
		e, err := readFrame(bytes.NewReader(data))
		if err != nil {
			return
		}
		require.LessOrEqual(t, len(e.Method)+len(e.Error)+len(e.Body), len(data))
	})
}
