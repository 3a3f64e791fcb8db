package status

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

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

// account is what one peer says it is doing.
type account struct {
	// Now lets the asker correct for this peer's clock.
	Now           time.Time         `cbor:"Now"`
	Load          api.PeerLoad      `cbor:"Load"`
	Problems      []api.Problem     `cbor:"Problems"`
	Transfers     []api.Transfer    `cbor:"Transfers"`
	TransferCount int               `cbor:"TransferCount"`
	Upstreams     []askedUpstream   `cbor:"Upstreams"`
	History       [2][]metrics.Step `cbor:"History"`
}

// askedUpstream has an age in place of a time, since clocks differ and the latest word counts.
type askedUpstream struct {
	Upstream api.Upstream  `cbor:"Upstream"`
	Age      time.Duration `cbor:"Age"`
}

func (s *Server) answerActivity(context.Context, mesh.Member, struct{}) (account, error) {
	status := s.status()
	a := account{
		Now: time.Now(), Problems: status.Problems, History: s.Metrics.History(),
		Load: api.PeerLoad{Name: status.Name, Version: s.Version, Health: status.Health, Used: s.Inventory.Store.Used(), Limit: s.Space.Limit()},
	}
	for i := range a.Problems {
		a.Problems[i].Message = sendable(a.Problems[i].Message)
	}
	for _, t := range s.Fetcher.Transfers() {
		a.Transfers = append(a.Transfers, api.Transfer{
			Peer: status.Name, Repository: t.Repo.String(), Digest: t.Item.Digest.String(), Size: t.Item.Size, Done: t.Offset,
			Parent: t.Parent, Upstream: t.Upstream, Background: t.Background,
		})
	}
	a.TransferCount, a.Transfers = len(a.Transfers), longest(a.Transfers, transfersPerPeer)
	for _, standing := range s.Origin.Standings() {
		upstream := api.Upstream{Registry: standing.Registry, State: api.UpstreamAnswering, Cause: sendable(standing.Cause), AskedBy: status.Name}
		if standing.Limited {
			upstream.State = api.UpstreamLimited
		} else if standing.Cause != "" {
			upstream.State = api.UpstreamFailing
		}
		if quota := standing.RateLimit; quota != nil {
			upstream.RateLimit = &api.RateLimit{Remaining: quota.Remaining, Limit: quota.Limit, WindowSeconds: int64(quota.Window / time.Second)}
		}
		a.Upstreams = append(a.Upstreams, askedUpstream{upstream, time.Since(standing.Asked)})
	}
	return a, nil
}

// sendable tames a text that may quote a registry. One byte that is not UTF-8 would make the whole answer unreadable.
func sendable(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), maxText)], "\uFFFD")
}

// longest keeps the n transfers that have the most left to do.
func longest(transfers []api.Transfer, n int) []api.Transfer {
	slices.SortFunc(transfers, func(a, b api.Transfer) int {
		return cmp.Or(cmp.Compare(b.Size-b.Done, a.Size-a.Done), cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.Digest, b.Digest))
	})
	return transfers[:min(len(transfers), n)]
}

// askAll calls ask for every live peer, and names those that did not answer.
func askAll(ctx context.Context, view *mesh.View, ask func(peer string) (answered bool)) (silent []string, err error) {
	var mu sync.Mutex
	var asking errgroup.Group
	asking.SetLimit(peersAtOnce)
	for _, peer := range view.Live {
		asking.Go(func() error {
			if !view.Member(peer).Responsive() || !ask(peer) {
				mu.Lock()
				defer mu.Unlock()
				silent = append(silent, peer)
			}
			return ctx.Err()
		})
	}
	err = asking.Wait()
	slices.Sort(silent)
	return silent, err
}

func (s *Server) activity(ctx context.Context) (api.Activity, time.Duration, error) {
	network := s.Inventory.Mesh
	view, now := network.View(), time.Now()
	var mu sync.Mutex
	var accounts []account
	silent, err := askAll(ctx, view, func(peer string) bool {
		a, err := mesh.Call(ctx, network, peer, s.accounts, struct{}{})
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			accounts = append(accounts, a)
		}
		return err == nil
	})
	activity := mergeAccounts(now, accounts)
	activity.Silent = silent
	return activity, activityLife(len(view.Live)), err
}

func mergeAccounts(now time.Time, accounts []account) api.Activity {
	slices.SortFunc(accounts, func(a, b account) int { return cmp.Compare(a.Load.Name, b.Load.Name) })
	activity := api.Activity{
		At: now.UTC(), Health: api.HealthOK, Peers: []api.PeerLoad{}, Transfers: []api.Transfer{},
		Problems: mergeProblems(accounts), Upstreams: mergeUpstreams(now, accounts),
		Hour: mergeTraffic(now, accounts, 0), Day: mergeTraffic(now, accounts, 1),
	}
	for _, a := range accounts {
		activity.Peers, activity.Transfers = append(activity.Peers, a.Load), append(activity.Transfers, a.Transfers...)
		activity.TransferCount += a.TransferCount
	}
	activity.Transfers = longest(activity.Transfers, maxTransfers)
	if len(activity.Problems) > 0 {
		activity.Health = activity.Problems[0].Health
	}
	return activity
}

func mergeProblems(accounts []account) []api.MeshProblem {
	merged := []api.MeshProblem{}
	for _, a := range accounts {
		for _, problem := range a.Problems {
			at := slices.IndexFunc(merged, func(p api.MeshProblem) bool { return p.Code == problem.Code })
			if at < 0 {
				at, merged = len(merged), append(merged, api.MeshProblem{Problem: problem})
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

func mergeUpstreams(now time.Time, accounts []account) []api.Upstream {
	byName := map[string]api.Upstream{}
	for _, a := range accounts {
		for _, asked := range a.Upstreams {
			latest, other := asked.Upstream, byName[asked.Upstream.Registry]
			if latest.Asked = now.Add(-asked.Age).UTC(); other.Asked.After(latest.Asked) {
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

func mergeTraffic(now time.Time, accounts []account, which int) api.Traffic {
	span := metrics.Spans()[which]
	first, seconds := span.Number(now)-span.Steps+1, int64(span.Step/time.Second)
	traffic := api.Traffic{
		Start: time.Unix(first*seconds, 0).UTC(), StepSeconds: seconds, Served: make([]int64, span.Steps), Upstream: make([]int64, span.Steps),
	}
	for _, a := range accounts {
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
