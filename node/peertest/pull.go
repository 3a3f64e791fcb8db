//go:build e2e

package peertest

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/metadata"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/membertest"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// LookUp reads the records of a tag from the real peer, and returns that of the image. The real peer must have pulled it.
func (p *Peers) LookUp(ctx context.Context, member *membertest.Member, repo, tag string) (record.Entry, error) {
	entries, err := membertest.Call(ctx, member, lookupCall, lookupRequest{metadata.Query{Repo: repo, Tag: tag}})
	if err != nil {
		return record.Entry{}, err
	}
	at := slices.IndexFunc(entries, func(e record.Entry) bool { return e.Image != nil })
	if at < 0 {
		return record.Entry{}, fmt.Errorf("the real peer has no record of %s:%s", repo, tag)
	}
	return entries[at], nil
}

// Pull makes the calls that one pull of a tag makes to a shard owner, which is the real peer.
func (p *Peers) Pull(ctx context.Context, member *membertest.Member, repo, tag string) error {
	e, err := p.LookUp(ctx, member, repo, tag)
	if err != nil {
		return err
	}
	used := record.Entry{Repo: repo, Image: e.Image.UsedUpdate(time.Now())}
	if _, err := membertest.Call(ctx, member, pushCall, []record.Entry{used}); err != nil {
		return err
	}
	_, err = membertest.Call(ctx, member, pushCall, []record.Entry{p.completeReplica(e, member)})
	return err
}

// Blob is a layer that played peers download. No bytes of it move.
type Blob struct {
	Key  coordinator.Key
	Size int64
	// Takes is how long a download lasts once it has a source.
	Takes time.Duration
}

// Download makes the reports of one download to its coordinator, which is the real peer. It returns whether it was sent upstream.
func (p *Peers) Download(ctx context.Context, member *membertest.Member, blob Blob) (upstream bool, _ error) {
	report := wave.Report{Peer: member.Name, Zone: member.Zone, State: wave.Seeking, Size: blob.Size}
	var started time.Time
	for {
		advice, err := membertest.Call(ctx, member, adviseCall, adviseRequest{blob.Key, report})
		if err != nil || report.State == wave.Complete {
			return upstream, err
		}
		report.Ticket = advice.Ticket
		report.Parent = advice.Parent
		switch {
		case advice.Parent != "":
			report.State = wave.Following
		case advice.Wait:
			report.State = wave.Seeking
		default:
			report.State = wave.Leading
			upstream = true
		}
		if report.State == wave.Seeking {
			if !membertest.Pause(ctx, advice.Next) {
				return upstream, ctx.Err()
			}
			continue
		}
		if started.IsZero() {
			started = time.Now()
		}
		if !membertest.Pause(ctx, min(advice.Next, blob.Takes-time.Since(started))) {
			return upstream, ctx.Err()
		}
		report.Offset = int64(float64(blob.Size) * min(1, float64(time.Since(started))/float64(blob.Takes)))
		if report.Offset == blob.Size {
			report.State = wave.Complete
		}
	}
}
