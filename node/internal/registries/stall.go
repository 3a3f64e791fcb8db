package registries

import "time"

// RecordStall notes that a download has left the registry for a peer, because nothing came. It does not shorten
// the Timeout of later pulls: blobs often come from another host than manifests do.
func (c *Client) RecordStall(registry string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.health.Add(registry, Health{Registry: registry, LastRequest: time.Now(), Failure: "a download from it stalled on this peer"})
}
