//go:build e2e

package peertest

import (
	"context"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/membertest"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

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
			if advice.Quiet {
				return upstream, nil
			}
			report.State = wave.Complete
		}
	}
}
