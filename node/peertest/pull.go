//go:build e2e

package peertest

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metadata"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/membertest"
)

// upstreamLatency is how long a played request for a manifest takes.
const upstreamLatency = 50 * time.Millisecond

// Tag names an image that the real peer has pulled.
type Tag struct{ Repo, Name string }

// LookUp reads the records of a tag from the real peer, as from any peer that has the image, and returns that of the image.
func (p *Peers) LookUp(ctx context.Context, member *membertest.Member, tag Tag) (record.Entry, error) {
	entries, err := membertest.Call(ctx, member, lookupCall, lookupRequest{tag.query()})
	if err != nil {
		return record.Entry{}, err
	}
	return tag.imageIn(entries)
}

// Listed returns how many complete replicas the real peer's record of an image lists.
func (p *Peers) Listed(ctx context.Context, tag Tag) (count int, _ error) {
	e, err := p.LookUp(ctx, p.Mesh.Random(), tag)
	if err != nil {
		return 0, err
	}
	for _, status := range e.Image.Replicas {
		if status.CoversAny() {
			count++
		}
	}
	return count, nil
}

func (t Tag) query() metadata.Query { return metadata.Query{Repo: t.Repo, Tag: t.Name} }

func (t Tag) imageIn(entries []record.Entry) (record.Entry, error) {
	at := slices.IndexFunc(entries, func(e record.Entry) bool { return e.Image != nil })
	if at < 0 {
		return record.Entry{}, fmt.Errorf("the real peer has no record of %s:%s", t.Repo, t.Name)
	}
	return entries[at], nil
}

// Pull makes to the real peer every call that a pull of a tag can make to a shard owner, and to the coordinator of its requests.
// In a real mesh those are seldom the same peer, and only a fifth of the peers would read and write at one shard owner.
// It returns whether the member had to ask upstream about the tag.
func (p *Peers) Pull(ctx context.Context, member *membertest.Member, tag Tag) (upstream bool, _ error) {
	if !p.Mesh.PeerHas(capability.SampledRecords | capability.Coalescing) {
		return true, p.pullAsFirstRelease(ctx, member, tag)
	}
	read, err := membertest.Call(ctx, member, readCall, readRequest{tag.query()})
	if err != nil {
		return false, err
	}
	e, err := tag.imageIn(read.Entries)
	if err != nil {
		return false, err
	}
	upstream, err = resolve(ctx, member, tag, e.Image.Root)
	if err != nil {
		return upstream, err
	}
	used := record.Entry{Repo: e.Repo, Image: e.Image.UsedUpdate(time.Now())}
	if _, err := membertest.Call(ctx, member, relayCall, []record.Entry{used}); err != nil {
		return upstream, err
	}
	_, err = membertest.Call(ctx, member, enlistCall, enlistRequest{completeReplica(e, member)})
	return upstream, err
}

// resolve shares another member's request for the tag, or makes one for the others.
func resolve(ctx context.Context, member *membertest.Member, tag Tag, root record.Item) (upstream bool, _ error) {
	role, err := membertest.Call(ctx, member, joinCall, joinRequest{sha256.Sum256([]byte(tag.Repo + ":" + tag.Name))})
	if err != nil || role.Answer != nil {
		return false, err
	}
	membertest.Pause(ctx, upstreamLatency)
	if role.Batch != 0 {
		_, err = membertest.Call(ctx, member, reportCall, batchReport{role.Batch, tagAnswer{root.Digest, root.Size, root.MediaType}})
	}
	return true, err
}

// pullAsFirstRelease is for measuring an older program. Its peers publish the whole record, and each lists its replica.
func (p *Peers) pullAsFirstRelease(ctx context.Context, member *membertest.Member, tag Tag) error {
	e, err := p.LookUp(ctx, member, tag)
	if err != nil {
		return err
	}
	e.Image = e.Image.Merge(e.Image.UsedUpdate(time.Now()))
	if _, err := membertest.Call(ctx, member, pushCall, []record.Entry{e}); err != nil {
		return err
	}
	_, err = membertest.Call(ctx, member, pushCall, []record.Entry{completeReplica(e, member)})
	return err
}
