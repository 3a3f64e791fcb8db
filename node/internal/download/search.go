package download

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	searchTimeout = 3 * time.Second
	// stragglers is how long a search that has found one copy waits for more.
	stragglers  = 20 * time.Millisecond
	searchWidth = 32
)

// search asks the record's holders, suspects too, those that the DHT names, and in a
// small mesh everybody. It returns as soon as one has the whole item.
func (d *download) search(ctx context.Context) []string {
	m := d.engine.cfg.Mesh
	ctx, cancel := context.WithTimeout(ctx, searchTimeout)
	defer cancel()
	var mu sync.Mutex
	var asking sync.WaitGroup
	var found []string
	asked := append(d.origins.unfitPeers(), m.Name())
	ask := func(peer string) bool {
		if !slices.Contains(asked, peer) {
			asked = append(asked, peer)
			asking.Go(func() {
				has, err := mesh.Call(ctx, m, peer, d.engine.progress, d.want.key())
				if err == nil && has.Complete {
					mu.Lock()
					defer mu.Unlock()
					found = append(found, peer)
					time.AfterFunc(stragglers, cancel)
				}
			})
		}
		return len(asked) < 3*searchWidth
	}
	view := m.View()
	holders := rank.First(m.Name(), d.want.Holders, searchWidth)
	others := rank.First(d.want.Repo.String(), view.Live, searchWidth)
	for _, peer := range slices.Concat(holders, others) {
		member := view.Member(peer)
		if member.Responsive() || member.Name != "" && slices.Contains(d.want.Holders, peer) {
			ask(peer)
		}
	}
	if len(view.Live) > searchWidth {
		m.Find(ctx, d.want.Item.Digest.String(), func(member mesh.Member) bool { return ask(member.Name) })
	}
	asking.Wait()
	return found
}
