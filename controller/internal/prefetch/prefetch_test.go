package prefetch

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const app = "reg.example/app"

type bench struct {
	Prefetcher
	t       *testing.T
	fetched chan string
	// imported has the requests to import, by node.
	imported map[string]api.TakeRequest
}

// newBench has a registry whose tags point at digest a, that never answers for slow.example, and that lacks anything
// called missing. A secret's name is its user. Three nodes run every image, and n2 is the first that has all of it.
func newBench(t *testing.T, settings ...string) *bench {
	b := &bench{t: t, fetched: make(chan string, 1000), imported: map[string]api.TakeRequest{}}
	b.Prefetcher = Prefetcher{
		Fetcher: b, Importer: b, Secrets: b, Usage: b, Settings: fixture.Settings(t, settings...), Log: slog.New(slog.DiscardHandler),
	}
	return b
}

func (b *bench) Fetch(ctx context.Context, request api.FetchRequest, _ []string) (api.FetchResult, error) {
	if strings.HasPrefix(request.Image, "slow.example") {
		<-ctx.Done()
	}
	b.fetched <- strings.TrimSpace(request.Image + " " + request.Username)
	if strings.Contains(request.Image, "missing") {
		return api.FetchResult{}, &api.Error{Message: "not found"}
	}
	return api.FetchResult{Digest: fixture.Digest("a")}, nil
}

func (b *bench) Import(_ context.Context, node string, request api.TakeRequest) (api.TakeResult, error) {
	b.imported[node] = request
	return api.TakeResult{Whole: node == "n2"}, nil
}

func (*bench) Credentials(_ context.Context, _ string, secrets []string, _ ref.Repository) (credentials []oci.Credential) {
	for _, name := range secrets {
		credentials = append(credentials, oci.Credential{Username: name})
	}
	return credentials
}

func (*bench) RuntimeImages(_ context.Context, demand usage.Demand) []usage.RuntimeImage {
	return []usage.RuntimeImage{{Node: "n1", Image: demand.Image}, {Node: "n2", Image: demand.Image}, {Node: "n3", Image: demand.Image}}
}

// during plans once a second, and returns what was fetched.
func (b *bench) during(span time.Duration, rows []api.Image, demands ...usage.Demand) (fetched []string) {
	for range span / time.Second {
		b.Plan(b.t.Context(), demands, peers.NewInventory(api.Images{Images: rows}, api.Status{}))
		time.Sleep(time.Second)
	}
	for len(b.fetched) > 0 {
		fetched = append(fetched, <-b.fetched)
	}
	return fetched
}

func TestImagesThatRanBeforeTheInstall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		current := usage.Demand{Image: fixture.Image(t, app+":v1@"+fixture.Digest("a")), Running: true, Secrets: []string{"user"}}
		assert.Equal(t, []string{app + ":v1 user"}, newBench(t).during(10*time.Second, nil, current))
		moved := usage.Demand{Image: fixture.Image(t, app+":v1@"+fixture.Digest("b")), Running: true}
		assert.Equal(t, []string{app + ":v1", app + "@" + fixture.Digest("b")}, newBench(t).during(10*time.Second, nil, moved))
	})
}

func TestNothingIsFetchedThatAKubeletPulls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		image := fixture.Image(t, app+":v1")
		template := usage.Demand{Image: image, Secrets: []string{"user"}}
		assert.Empty(t, newBench(t).during(time.Minute, nil, template, usage.Demand{Image: image, Pulling: true}))
		assert.Empty(t, newBench(t).during(time.Minute, []api.Image{{Name: app + ":v1", Holders: []string{"n"}}}, template))
	})
}

func TestWhatIsOverTheCapIsNotFetchedButStaysReadable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		over := usage.Demand{Image: fixture.Image(t, app+":v1"), Secrets: []string{"user"}, OverCap: true}
		assert.Empty(t, newBench(t).during(time.Minute, nil, over))
		assert.Len(t, newBench(t).during(time.Minute, []api.Image{{Name: app + ":v1", Holders: []string{"n"}, Private: true}}, over), 1)
	})
}

func TestEachCredentialIsUsedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		rows := []api.Image{{Name: app + ":v1", Holders: []string{"n"}, Private: true}}
		as := func(users ...string) usage.Demand {
			return usage.Demand{Image: fixture.Image(t, app+":v1"), Secrets: users}
		}
		assert.Equal(t, []string{app + ":v1 shop", app + ":v1 lab"}, b.during(time.Hour, rows, as("shop"), as("lab"), as()))
		assert.Equal(t, []string{app + ":v1 rotated"}, b.during(time.Hour, rows, as("rotated"), as("lab")))
	})
}

func TestASecretIsConfirmedOnceItHasFetchedItsPrivateImages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		assert.False(t, b.Confirmed(t.Context(), "shop", "login"), "nothing is known yet")
		var rows []api.Image
		var demands []usage.Demand
		for secret, name := range map[string]string{"login": app + ":v1", "refused": app + ":missing"} {
			rows = append(rows, api.Image{Name: name, Holders: []string{"n"}, Private: true})
			demands = append(demands, usage.Demand{Namespace: "shop", Image: fixture.Image(t, name), Secrets: []string{secret}})
		}
		b.during(time.Minute, rows, demands...)
		assert.True(t, b.Confirmed(t.Context(), "shop", "login"))
		assert.False(t, b.Confirmed(t.Context(), "shop", "refused"))
		assert.True(t, b.Confirmed(t.Context(), "lab", "refused"), "no private image depends on it")
	})
}

func TestASlowRegistryHoldsUpOnlyItsNamespace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		var demands []usage.Demand
		for _, tag := range strings.Fields("a b c d e f") {
			demands = append(demands, usage.Demand{Namespace: "slow", Image: fixture.Image(t, "slow.example/x:"+tag)})
		}
		demands = append(demands, usage.Demand{Namespace: "shop", Image: fixture.Image(t, app+":missing")})
		assert.Len(t, b.during(time.Hour, nil, demands...), 8, "attempts double their pause")
		assert.Equal(t, map[string]string{app + ":missing": "not found"}, b.Problems())
	})
}

func TestARunningImageIsImportedFromRuntimesUntilItIsWhole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		running := usage.Demand{Image: fixture.Image(t, app+":v1@"+fixture.Digest("a")), Running: true, Pods: 3}
		importsOf := func(b *bench, demands ...usage.Demand) map[string]api.TakeRequest {
			b.during(10*time.Second, nil, demands...)
			b.Wait()
			return b.imported
		}
		assert.Empty(t, importsOf(newBench(t), running), "importing is off by default")

		imported := importsOf(newBench(t, "takeContent: true"), running)
		assert.ElementsMatch(t, []string{"n1", "n2"}, slices.Collect(maps.Keys(imported)))
		assert.True(t, imported["n1"].Open)

		neighbour := usage.Demand{Namespace: "lab", Image: fixture.Image(t, app+":v2"), Secrets: []string{"user"}}
		imported = importsOf(newBench(t, "takeContent: true"), running, neighbour)
		require.Contains(t, imported, "n1")
		assert.False(t, imported["n1"].Open, "another namespace has a credential for the repository")
	})
}
