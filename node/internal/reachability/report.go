package reachability

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// Grace is how long a peer must have been unreachable before anybody is told. A late connect clears it sooner.
	Grace = 5 * time.Second
	// reportLifetime spans several probes, each of which repeats the report.
	reportLifetime = 15 * time.Second
)

// report tells a peer that the caller cannot reach its blob port, which it cannot find out for itself.
var report = mesh.Method[struct{}, struct{}]{Name: "blobs.unreachable", Patience: ping.Patience}

func (c *Client) sendReport(ctx context.Context, peer mesh.Member) {
	if c.Blocked() {
		return // the firewall may well be this node's
	}
	_, _ = mesh.Call(ctx, c.mesh, peer.Name, report, struct{}{}) // the next probe repeats it, and the first release does not know it
}

func (c *Client) handleReport(_ context.Context, from mesh.Member, _ struct{}) (struct{}, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, known := c.reports[from.Name]
	if from.Name != "" && (known || len(c.reports) < maxListed) {
		c.reports[from.Name] = time.Now()
	}
	return struct{}{}, nil
}

func (c *Client) expireReports() {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.reports, func(_ string, received time.Time) bool { return time.Since(received) > reportLifetime })
}

// UnreachableFrom names up to 100 peers that have lately reported that they cannot reach this peer's blob port.
func (c *Client) UnreachableFrom() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Sorted(maps.Keys(c.reports))
}
