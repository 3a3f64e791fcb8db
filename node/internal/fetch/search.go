package fetch

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	searchTimeout = 3 * time.Second
	// stragglers is how long a search that has found one copy waits for more.
	stragglers  = 20 * time.Millisecond
	searchWidth = 32
)

// lastResort searches the whole mesh before upstream's failure is allowed to fail the pull.
func (fd *feed) lastResort(failure error) error {
	if fd.searches < pacing.MaxSearches && fd.ctx.Err() == nil {
		fd.searches++
		if fd.found = fd.search(fd.ctx); len(fd.found) > 0 {
			return nil
		}
	}
	return failure
}

// search asks the record's holders, suspects too, those that the DHT names, and in a
// small mesh everybody. It returns as soon as one has the whole item.
func (fd *feed) search(ctx context.Context) []string {
	ctx, cancel := context.WithTimeout(ctx, searchTimeout)
	defer cancel()
	var mu sync.Mutex
	var asking sync.WaitGroup
	var found []string
	asked := append(slices.Clone(fd.unfit), fd.Mesh.Name())
	ask := func(peer string) bool {
		if !slices.Contains(asked, peer) {
			asked = append(asked, peer)
			asking.Go(func() {
				if has, err := mesh.Call(ctx, fd.Mesh, peer, fd.progress, fd.want.key()); err == nil && has.Complete {
					mu.Lock()
					defer mu.Unlock()
					found = append(found, peer)
					time.AfterFunc(stragglers, cancel)
				}
			})
		}
		return len(asked) < 3*searchWidth
	}
	view := fd.Mesh.View()
	for _, peer := range slices.Concat(rank.First(fd.Mesh.Name(), fd.want.Holders, searchWidth), rank.First(fd.want.Repo.String(), view.Live, searchWidth)) {
		if member := view.Member(peer); member.Responsive() || member.Name != "" && slices.Contains(fd.want.Holders, peer) {
			ask(peer)
		}
	}
	if len(view.Live) > searchWidth {
		fd.Mesh.Find(ctx, fd.want.Item.Digest.String(), func(member mesh.Member) bool { return ask(member.Name) })
	}
	asking.Wait()
	return found
}
