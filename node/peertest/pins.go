//go:build e2e

package peertest

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/membertest"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// PinShard is the key whose first peers in rendezvous order are the shard owners of all pin sets.
	PinShard = ""

	shardOwners  = 5
	pinsPerOwner = 10
	setsPerPush  = 10
	// forwardTime is how long the real peer is given to pass a pin set on.
	forwardTime = time.Second
)

func (p *Peers) handlePush(_ context.Context, to *membertest.Member, entries []record.Entry) (struct{}, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range entries {
		if e.Pins != nil {
			p.forwarded[e.Pins.Owner] = append(p.forwarded[e.Pins.Owner], to)
		}
	}
	return struct{}{}, nil
}

func pinSet(owner string) record.Entry {
	now := time.Now()
	set := &record.PinSet{Owner: owner, Version: uint64(record.TimestampOf(now)), Time: record.TimestampOf(now)}
	for i := range pinsPerOwner {
		set.Pins = append(set.Pins, record.Pin{Repo: fmt.Sprintf("registry.example/%s/app-%d", owner, i), Tag: fmt.Sprint(set.Version)})
	}
	return record.Entry{Pins: set}
}

// AddPins gives the real peer the pin sets of so many namespaces, with ten pins in each.
func (p *Peers) AddPins(ctx context.Context, namespaces int) error {
	var sets []record.Entry
	for i := range namespaces {
		sets = append(sets, pinSet(fmt.Sprint("namespace-", i)))
	}
	for batch := range slices.Chunk(sets, setsPerPush) {
		if _, err := membertest.Call(ctx, p.Mesh.Random(), pushCall, batch); err != nil {
			return err
		}
	}
	return nil
}

// ChangePins plays a change of one owner's pins, and returns how many members pushed it to the real peer, which must be a shard owner.
//
// The members pass the change on as the real peer does. If it pushes to the other shard owners, so does every member.
// Otherwise it is pushed to by as many as it pushes to.
func (p *Peers) ChangePins(ctx context.Context, owner string) (pushes int, _ error) {
	p.takeForwarded(owner)
	change := []record.Entry{pinSet(owner)}
	if _, err := membertest.Call(ctx, p.Mesh.Random(), pushCall, change); err != nil {
		return 0, err
	}
	membertest.Pause(ctx, forwardTime)
	senders := p.takeForwarded(owner)
	if p.includesShardOwners(senders) {
		senders = p.Mesh.Members()
	}
	var pushing errgroup.Group
	for _, member := range senders {
		pushing.Go(func() error {
			_, err := membertest.Call(ctx, member, pushCall, change)
			return err
		})
	}
	return 1 + len(senders), pushing.Wait()
}

func (p *Peers) takeForwarded(owner string) []*membertest.Member {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer delete(p.forwarded, owner)
	return p.forwarded[owner]
}

func (p *Peers) includesShardOwners(members []*membertest.Member) bool {
	others := rank.First(PinShard, namesOf(p.Mesh.Members()), shardOwners-1)
	names := namesOf(members)
	return !slices.ContainsFunc(others, func(name string) bool { return !slices.Contains(names, name) })
}

func namesOf(members []*membertest.Member) []string {
	names := make([]string, len(members))
	for i, member := range members {
		names[i] = member.Name
	}
	return names
}
