package download

import (
	"sync"
	"time"
)

// speedWindow is long enough that socket buffers, which fill and empty faster than any link, add little to a measurement.
const speedWindow = 500 * time.Millisecond

// speedMeter finds the highest throughput that pulls have reached in one direction. The link is at least that fast.
type speedMeter struct {
	mu      sync.Mutex
	began   time.Time
	bytes   int64
	highest int64
}

// add counts bytes. If they end a window that was faster than all before, it returns that speed in bytes a second.
func (m *speedMeter) add(now time.Time, n int) (speed int64, isHighest bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.bytes += int64(n)
	elapsed := now.Sub(m.began)
	if elapsed < speedWindow {
		return 0, false
	}
	speed = int64(float64(m.bytes) / elapsed.Seconds())
	isHighest = speed > m.highest
	m.highest = max(m.highest, speed)
	m.began = now
	m.bytes = 0
	return speed, isHighest
}
