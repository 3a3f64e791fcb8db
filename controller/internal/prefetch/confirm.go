package prefetch

import (
	"context"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

// privateDemands returns the demands for private images that the mesh has.
func privateDemands(demands []usage.Demand, inventory *peers.Inventory) []usage.Demand {
	private := []usage.Demand{} // not nil, which stands for no plan yet
	for _, demand := range demands {
		if inventory.Holds(demand.Image) && inventory.Find(demand.Image).Private {
			private = append(private, demand)
		}
	}
	return private
}

// Confirmed reports whether a pull secret, as it is now, has fetched each of the cached private images that it is used for.
// Its credentials then work in an outage.
func (p *Prefetcher) Confirmed(ctx context.Context, namespace, secret string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, demand := range p.private {
		if demand.Namespace != namespace || !slices.Contains(demand.Secrets, secret) {
			continue
		}
		hasFetched := func(credential oci.Credential) bool {
			t := p.tasks[newTaskID(peers.ImageName(demand.Image), credential)]
			return t != nil && t.succeeded
		}
		credentials := p.Secrets.Credentials(ctx, namespace, []string{secret}, demand.Image.Repository)
		if len(credentials) > 0 && !slices.ContainsFunc(credentials, hasFetched) {
			return false
		}
	}
	return p.private != nil
}
