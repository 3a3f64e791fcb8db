package health

import (
	"context"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// peersAtOnce bounds the calls of one poll.
const peersAtOnce = 32

// pollEach calls poll for each of the peers, and names those that did not answer.
func pollEach(ctx context.Context, view *mesh.View, peers []string, poll func(peer string) error) (unanswered []string, err error) {
	var mu sync.Mutex
	var polling errgroup.Group
	polling.SetLimit(peersAtOnce)
	for _, peer := range peers {
		if ctx.Err() != nil {
			break
		}
		polling.Go(func() error {
			if !view.Member(peer).Responsive() || poll(peer) != nil {
				mu.Lock()
				defer mu.Unlock()
				unanswered = append(unanswered, peer)
			}
			return nil
		})
	}
	_ = polling.Wait() // no call returns an error
	slices.Sort(unanswered)
	return unanswered, ctx.Err()
}
