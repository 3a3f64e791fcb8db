package prefetch

import (
	"context"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

// maxImportNodes bounds the nodes that one image is imported from. One may not be enough: a runtime has only its own
// platform, and may have discarded layers.
const maxImportNodes = 8

func (p *Prefetcher) mayImport(demand usage.Demand) bool {
	return demand.Pods > 0 && p.Settings.Get().ImportFromRuntime
}

// importFromRuntimes has the peers on the nodes that run an image import it from their runtimes.
// It returns the nodes whose peers imported something. A fetch from the registry has to supply the rest.
func (p *Prefetcher) importFromRuntimes(ctx context.Context, demand usage.Demand, credential oci.Credential, all []usage.Demand) []string {
	if !p.mayImport(demand) {
		return nil
	}
	// If any workload in the cluster has a credential for the repository, it may be private, even if this workload has none.
	mayBePrivate := slices.ContainsFunc(all, func(other usage.Demand) bool {
		repository := other.Image.Repository
		return repository == demand.Image.Repository && len(p.Secrets.Credentials(ctx, other.Namespace, other.Secrets, repository)) > 0
	})
	var nodes []string
	sources := p.Usage.RuntimeImages(ctx, demand)
	for _, source := range sources[:min(len(sources), maxImportNodes)] {
		request := api.FetchRequest{Image: source.Image.String(), Username: credential.Username, Password: credential.Password}
		result, err := p.Importer.Import(ctx, source.Node, api.TakeRequest{FetchRequest: request, Open: !mayBePrivate})
		if err != nil {
			p.Log.Info("cannot import an image from a node's runtime", "node", source.Node, "image", request.Image, "error", err)
			continue
		}
		nodes = append(nodes, source.Node)
		if result.Whole {
			break
		}
	}
	return nodes
}
