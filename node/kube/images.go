package kube

import (
	"context"
	"net/url"

	"github.com/kuik-mesh/kuik-mesh/node/internal/runtimes"
)

// Images lists the largest images of this node's runtime, as its kubelet last reported them.
func (c *Cluster) Images(ctx context.Context) ([]runtimes.Image, error) {
	type object struct {
		Status struct{ Images []runtimes.Image }
	}
	reply, err := get[object](ctx, c.server, url.Values{"resourceVersion": {"0"}}, "api/v1/nodes", c.config.Node)
	return reply.Status.Images, err
}
