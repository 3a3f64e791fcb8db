package poll

import (
	"context"
	"time"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
)

// silenceTime is how long a census waits for a peer that does not answer. That wait puts no load on the mesh.
const silenceTime = 3 * time.Second

// census has one peer ask all the others, which is all that peers of the first release offer. cost is how long the mesh worked on it.
func (p *Poller) census(ctx context.Context) (_ *peers.Inventory, cost time.Duration, _ error) {
	status, err := p.Mesh.Status(ctx)
	if err != nil {
		return nil, 0, err
	}
	began := time.Now()
	images, err := p.Mesh.Images(ctx)
	cost = time.Since(began)
	if err != nil {
		return nil, cost, err
	}
	inventory := peers.NewInventory(images, status)
	if inventory.Partial {
		cost = max(0, cost-silenceTime)
	}
	// A peer that has just started does not know the others yet, so it leaves out their images without reporting them as silent.
	inventory.Partial = inventory.Partial || len(status.Peers) < len(p.Peers.Ready())
	return inventory, cost, nil
}
