package mesh

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"
)

const retirementsAtOnce = 32

// retirement names one run of a peer, so that it cannot touch a successor of the same name.
type retirement struct {
	Name string `cbor:"Name"`
	Boot int64  `cbor:"Boot"`
}

var retire = Method[retirement, struct{}]{Name: "peer.retire", Patience: 2 * time.Second}

// Retire tells every peer that a vanished one will not come back. They then take it for
// draining, as if it had said so itself before it went. It fails if any peer did not hear.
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

func (m *Mesh) handleRetirements() {
	Handle(m, retire, func(_ context.Context, _ Member, gone retirement) (struct{}, error) {
		m.roster.retire(gone)
		return struct{}{}, nil
	})
}

// retire may come before gossip has told of the death. Should the peer speak again, its own word counts.
func (r *roster) retire(gone retirement) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m, known := r.members[gone.Name]; known && m.Boot == gone.Boot && !m.Draining && m.Name != r.self {
		m.Draining = true
		r.put(m, m.State)
	}
}
