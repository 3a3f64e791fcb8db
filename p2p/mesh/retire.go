package mesh

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"
)

const retirementsAtOnce = 32

// retirement names one run of a peer, so that it cannot affect a successor of the same name.
type retirement struct {
	Name string `cbor:"Name"`
	Boot int64  `cbor:"Boot"`
}

var retire = Method[retirement, struct{}]{Name: "peer.retire", Patience: 2 * time.Second}

// Retire tells every peer that a vanished one will not come back. They then treat it as draining,
// as if it had announced that before it vanished. Retire fails if the call to any peer fails.
func (m *Mesh) Retire(ctx context.Context, gone Member) error {
	var telling errgroup.Group
	telling.SetLimit(retirementsAtOnce)
	for _, name := range m.View().Live {
		telling.Go(func() error {
			_, err := Call(ctx, m, name, retire, retirement{gone.Name, gone.Boot})
			return err
		})
	}
	return telling.Wait()
}

// GossipRetirement is Retire at the cost of a few packets from each peer, instead of a call to each. It returns
// at once, and may miss a peer. Use it only if every peer has it: the first release ignores it.
func (m *Mesh) GossipRetirement(gone Member) { m.gossip.Retire(gone.Name, gone.Boot) }

func (m *Mesh) handleRetirements() {
	Handle(m, retire, func(_ context.Context, _ Member, gone retirement) (struct{}, error) {
		m.members.Retire(gone.Name, gone.Boot)
		return struct{}{}, nil
	})
}
