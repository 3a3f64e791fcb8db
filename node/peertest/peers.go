//go:build e2e

package peertest

import (
	"context"
	"sync"
	"time"

	"github.com/fxamacker/cbor/v2"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/membertest"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// Peers are played peers of this release. The methods are safe for concurrent use.
type Peers struct {
	Mesh *membertest.Mesh

	mu    sync.Mutex
	trees map[coordinator.Key]*wave.Wave
	// forwarded has the members to which the real peer has pushed each owner's pins.
	forwarded map[string][]*membertest.Member
}

// New makes the peers. Start and close their Mesh.
func New(cfg membertest.Config) *Peers {
	cfg.Capabilities = capability.All
	m := membertest.New(cfg)
	p := &Peers{Mesh: m, trees: map[coordinator.Key]*wave.Wave{}, forwarded: map[string][]*membertest.Member{}}
	// As shard owners they have no record that the real peer lacks, and no other caller for it to share a request with.
	answer(m, lookupCall, nil)
	answer(m, readCall, readReply{Authoritative: true})
	answer(m, relayCall, struct{}{})
	answer(m, joinCall, joinReply{})
	membertest.Handle(m, enlistCall, func(_ context.Context, _ *membertest.Member, request enlistRequest) ([]record.Entry, error) {
		return []record.Entry{request.Update}, nil
	})
	membertest.Handle(m, pushCall, p.handlePush)
	membertest.Handle(m, summaryCall, p.handleSummary)
	membertest.Handle(m, offerCall, p.handleOffers)
	membertest.Handle(m, adviseCall, p.handleReport)
	// Every node runs the same images.
	m.AnswerLikeThePeer("images.census")
	m.AnswerLikeThePeer("status.activity")
	return p
}

// answer gives a method a fixed reply.
func answer[Request, Reply any](m *membertest.Mesh, method mesh.Method[Request, Reply], reply Reply) {
	membertest.Handle(m, method, func(context.Context, *membertest.Member, Request) (Reply, error) { return reply, nil })
}

// handleSummary says that the records agree.
func (p *Peers) handleSummary(_ context.Context, to *membertest.Member, request cbor.RawMessage) (struct{}, error) {
	if p.Mesh.Reciprocating() {
		p.Mesh.Go(func(ctx context.Context) { _, _ = membertest.Call(ctx, to, summaryCall, request) }) // the result is recorded
	}
	return struct{}{}, nil
}

// handleOffers accepts replicas, and reports them complete at once.
func (p *Peers) handleOffers(_ context.Context, to *membertest.Member, offers []offer) ([]offerReply, error) {
	var updates []record.Entry
	for _, o := range offers {
		updates = append(updates, completeReplica(o.Image, to))
	}
	p.Mesh.Go(func(ctx context.Context) { _, _ = membertest.Call(ctx, to, pushCall, updates) }) // the result is recorded
	return make([]offerReply, len(offers)), nil
}

// completeReplica returns the update which says that a member has as much of an image as the best of its holders.
func completeReplica(e record.Entry, member *membertest.Member) record.Entry {
	status := record.ReplicaStatus{Peer: member.Name, Updated: record.TimestampOf(time.Now()), Present: true}
	for _, other := range e.Image.Statuses() {
		status.Platforms = max(status.Platforms, other.Platforms)
	}
	return record.Entry{Repo: e.Repo, Image: &record.Image{Root: e.Image.Root, Replicas: []record.ReplicaStatus{status}}}
}

// handleReport coordinates the real peer's own downloads.
func (p *Peers) handleReport(_ context.Context, _ *membertest.Member, request adviseRequest) (wave.Advice, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.trees[request.Key] == nil {
		p.trees[request.Key] = &wave.Wave{}
	}
	return p.trees[request.Key].Advise(time.Now(), request.Report), nil
}
