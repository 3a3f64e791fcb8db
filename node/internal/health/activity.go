package health

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	transfersPerPeer = 16
	maxTransfers     = 100
	maxUpstreams     = 100
	maxText          = 2000
)

// peerActivity is what one peer says it is doing.
type peerActivity struct {
	// Now lets the caller correct for this peer's clock.
	Now           time.Time         `cbor:"Now"`
	Load          api.PeerLoad      `cbor:"Load"`
	Problems      []api.Problem     `cbor:"Problems"`
	Transfers     []api.Transfer    `cbor:"Transfers"`
	TransferCount int               `cbor:"TransferCount"`
	Upstreams     []agedUpstream    `cbor:"Upstreams"`
	History       [2][]metrics.Step `cbor:"History"`
}

// agedUpstream has an age in place of a time, since peers' clocks differ and the latest response counts.
type agedUpstream struct {
	Upstream api.Upstream  `cbor:"Upstream"`
	Age      time.Duration `cbor:"Age"`
}

func (r *Reporter) handleActivity(context.Context, mesh.Member, struct{}) (peerActivity, error) {
	status := r.status()
	a := peerActivity{
		Now: time.Now(), Problems: status.Problems, History: r.Metrics.History(),
		Load: api.PeerLoad{
			Name: status.Name, Version: r.Version, Health: status.Health,
			Used: r.Blobs.Used(), Limit: r.Quota.Limit(),
		},
	}
	for i := range a.Problems {
		a.Problems[i].Message = sanitize(a.Problems[i].Message)
	}
	for _, t := range r.Downloads.Transfers() {
		a.Transfers = append(a.Transfers, api.Transfer{
			Peer: status.Name, Repository: t.Repo.String(), Digest: t.Item.Digest.String(), Size: t.Item.Size, Done: t.Offset,
			Parent: t.Parent, Upstream: t.Upstream, Background: t.Background,
		})
	}
	a.TransferCount = len(a.Transfers)
	a.Transfers = longest(a.Transfers, transfersPerPeer)
	for _, h := range r.Registries() {
		upstream := api.Upstream{Registry: h.Registry, State: api.UpstreamAnswering, Cause: sanitize(h.Failure), AskedBy: status.Name}
		if h.RateLimited {
			upstream.State = api.UpstreamLimited
		} else if h.Failure != "" {
			upstream.State = api.UpstreamFailing
		}
		if quota := h.RateLimit; quota != nil {
			upstream.RateLimit = &api.RateLimit{Remaining: quota.Remaining, Limit: quota.Limit, WindowSeconds: int64(quota.Window / time.Second)}
		}
		a.Upstreams = append(a.Upstreams, agedUpstream{upstream, time.Since(h.LastRequest)})
	}
	return a, nil
}

// sanitize shortens a text that may quote a registry, and makes it UTF-8. One invalid byte would make the whole reply unreadable.
func sanitize(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), maxText)], "\uFFFD")
}

// longest keeps the n transfers that have the most left to do.
func longest(transfers []api.Transfer, n int) []api.Transfer {
	slices.SortFunc(transfers, func(a, b api.Transfer) int {
		return cmp.Or(cmp.Compare(b.Size-b.Done, a.Size-a.Done), cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.Digest, b.Digest))
	})
	return transfers[:min(len(transfers), n)]
}

func (r *Reporter) activity(ctx context.Context) (api.Activity, time.Duration, error) {
	view := r.Mesh.View()
	now := time.Now()
	var mu sync.Mutex
	var peers []peerActivity
	unanswered, err := pollAll(ctx, view, func(peer string) error {
		reply, err := mesh.Call(ctx, r.Mesh, peer, activityCall, struct{}{})
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			peers = append(peers, reply)
		}
		return err
	})
	activity := mergeActivity(now, peers)
	activity.Silent = unanswered
	return activity, activityTTL(len(view.Live)), err
}

func mergeActivity(now time.Time, peers []peerActivity) api.Activity {
	slices.SortFunc(peers, func(a, b peerActivity) int { return cmp.Compare(a.Load.Name, b.Load.Name) })
	activity := api.Activity{
		At: now.UTC(), Health: api.HealthOK, Peers: []api.PeerLoad{}, Transfers: []api.Transfer{},
		Problems: mergeProblems(peers), Upstreams: mergeUpstreams(now, peers),
		Hour: mergeTraffic(now, peers, 0), Day: mergeTraffic(now, peers, 1),
	}
	for _, a := range peers {
		activity.Peers = append(activity.Peers, a.Load)
		activity.Transfers = append(activity.Transfers, a.Transfers...)
		activity.TransferCount += a.TransferCount
	}
	activity.Transfers = longest(activity.Transfers, maxTransfers)
	if len(activity.Problems) > 0 {
		activity.Health = activity.Problems[0].Health
	}
	return activity
}

func mergeProblems(peers []peerActivity) []api.MeshProblem {
	merged := []api.MeshProblem{}
	for _, a := range peers {
		for _, problem := range a.Problems {
			at := slices.IndexFunc(merged, func(p api.MeshProblem) bool { return p.Code == problem.Code })
			if at < 0 {
				at = len(merged)
				merged = append(merged, api.MeshProblem{Problem: problem})
			} else if problem.Health.Gravity() > merged[at].Health.Gravity() {
				merged[at].Problem = problem
			}
			merged[at].Peers = append(merged[at].Peers, a.Load.Name)
		}
	}
	slices.SortFunc(merged, func(a, b api.MeshProblem) int {
		return cmp.Or(b.Health.Gravity()-a.Health.Gravity(), cmp.Compare(a.Code, b.Code))
	})
	return merged
}

// mergeUpstreams keeps, for each registry, the latest response and the lowest remaining quota.
func mergeUpstreams(now time.Time, peers []peerActivity) []api.Upstream {
	byName := map[string]api.Upstream{}
	for _, a := range peers {
		for _, asked := range a.Upstreams {
			latest, other := asked.Upstream, byName[asked.Upstream.Registry]
			latest.Asked = now.Add(-asked.Age).UTC()
			if other.Asked.After(latest.Asked) {
				latest, other = other, latest
			}
			if other.RateLimit != nil && (latest.RateLimit == nil || other.RateLimit.Remaining < latest.RateLimit.Remaining) {
				latest.RateLimit = other.RateLimit
			}
			byName[latest.Registry] = latest
		}
	}
	merged := slices.AppendSeq([]api.Upstream{}, maps.Values(byName))
	slices.SortFunc(merged, func(a, b api.Upstream) int { return b.Asked.Compare(a.Asked) })
	merged = merged[:min(len(merged), maxUpstreams)]
	slices.SortFunc(merged, func(a, b api.Upstream) int { return cmp.Compare(a.Registry, b.Registry) })
	return merged
}

// mergeTraffic adds up the peers' traffic over one of metrics.Spans.
func mergeTraffic(now time.Time, peers []peerActivity, which int) api.Traffic {
	span := metrics.Spans()[which]
	first := span.Number(now) - span.Steps + 1
	seconds := int64(span.Step / time.Second)
	traffic := api.Traffic{
		Start: time.Unix(first*seconds, 0).UTC(), StepSeconds: seconds,
		Served: make([]int64, span.Steps), Upstream: make([]int64, span.Steps),
	}
	for _, a := range peers {
		// A peer numbers its steps by its own clock.
		ahead := int64(a.Now.Sub(now).Round(span.Step) / span.Step)
		for _, step := range a.History[which] {
			if at := min(step.Number-ahead-first, span.Steps-1); at >= 0 {
				traffic.Served[at] += step.Served
				traffic.Upstream[at] += step.Upstream
			}
		}
	}
	return traffic
}
