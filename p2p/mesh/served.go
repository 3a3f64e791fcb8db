package mesh

import (
	"maps"
	"sync"
)

// callCounter counts the requests that this peer has served, by name. Only names that have a handler are counted, so it stays small.
type callCounter struct {
	mu     sync.Mutex
	byName map[string]int
}

func (c *callCounter) add(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byName == nil {
		c.byName = map[string]int{}
	}
	c.byName[name]++
}

// CallsServed returns how many calls this peer has served since it started, by method. Its calls to itself
// are included, and so are the requests of the DHT.
func (m *Mesh) CallsServed() map[string]int {
	m.served.mu.Lock()
	defer m.served.mu.Unlock()
	return maps.Clone(m.served.byName)
}
