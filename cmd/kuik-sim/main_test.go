package main

import (
	"encoding/json"
	"errors"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/cmd/internal/cli"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
	"github.com/kuik-mesh/kuik-mesh/sim"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

func execute(t *testing.T, input string, args ...string) (string, error) {
	t.Helper()
	var out strings.Builder
	root := rootCommand()
	root.SetArgs(args)
	root.SetIn(strings.NewReader(input))
	root.SetOut(&out)
	err := root.ExecuteContext(t.Context())
	return out.String(), err
}

func succeed(t *testing.T, input string, args ...string) string {
	t.Helper()
	out, err := execute(t, input, args...)
	require.NoError(t, err)
	return out
}

func simulate(t *testing.T, text string, args ...string) (r sim.Result) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(succeed(t, text, append([]string{"run", "-", "--json"}, args...)...)), &r))
	return r
}

func save(t *testing.T, name string, content []byte) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}

func TestTheDefaultsAreAPeers(t *testing.T) {
	cfg := node.DefaultConfig()
	want := scenario.Peer{
		Replicas: cfg.Replicas, RepairDelay: cfg.RepairDelay, Timeout: cfg.Patience, BackgroundRate: scenario.Rate(cfg.BackgroundRate),
	}
	assert.Equal(t, want, scenario.Default().Peer)
}

func TestFailedPullsAreAResult(t *testing.T) {
	const text = "zones: [{name: a, nodes: 2}]\nimages: [{name: app, layers: [1MB]}]\nevents: [{at: 0s, upstream: down}, {at: 1s, pull: app}]"
	assert.Contains(t, succeed(t, text, "run", "-"), "2 of 2 pulls failed")
	assert.Equal(t, 5, simulate(t, text, "--nodes", "5").Pulls.Failed)
	out := succeed(t, text, "run", "-", "--json")
	for _, key := range []string{
		"pulls", "ok", "failed", "p50Seconds", "p99Seconds", "maxSeconds", "upstreamBytes", "crossZoneBytes", "imagesLost",
	} {
		assert.Contains(t, out, `"`+key+`":`)
	}
	assert.Contains(t, succeed(t, text, "sweep", "-", "--replicas", "1-2"), "no factor tried is shown to survive 95% of runs")
}

func TestAReportKeepsNamesAsTextAndNeedsNothingElse(t *testing.T) {
	for _, events := range []string{"[]", "[{at: 0s, pull: all}]", "[{at: 0s, kill: all}, {at: 1s, pull: all}]"} {
		page := filepath.Join(t.TempDir(), "report.html")
		succeed(t, "title: <u>x\nzones: [{name: </script><u>, nodes: 2}]\nimages: [{name: <u>, layers: [1MB]}]\nevents: "+events,
			"run", "-", "--report", page)
		html, err := os.ReadFile(page)
		require.NoError(t, err)
		assert.Contains(t, string(html), "<h1>&lt;u&gt;x</h1>")
		assert.Contains(t, string(html), "central cache (model)")
		for _, unwanted := range []string{"<u>", " src=", " href=", "NaN", "Inf", "ZgotmplZ"} {
			assert.NotContains(t, string(html), unwanted)
		}
	}
}

func TestMistakesOnTheCommandLine(t *testing.T) {
	text := succeed(t, "", "examples", "edge-site")
	file := save(t, "mine", []byte(text))
	for _, c := range []struct {
		args, want string
		misuse     bool
	}{
		{"run", "edge-site", true},
		{"sweeep", `there is "sweep"`, true},
		{"run nothing.yaml", "there is no file", false},
		{"examples krakn", `did you mean "kraken"?`, false},
		{"run FILE --report FILE", "would overwrite a scenario", true},
		{"run FILE --report FILE.d/a.html", "there is no directory", false},
		{"run FILE --report --json", "needs a file's name", true},
		{"run FILE --replicas 0", "from 1", true},
		{"sweep FILE --target 100%", "under 100%", true},
		{"sweep FILE --target 99.999%", "limit of 200000 runs", true},
		{"sweep FILE --nodes 5,000", `"000" is no number`, true},
		{"sweep FILE --nodes 50000", "the limit is 20,000", false},
		{"snapshot --link 10G", "bits or bytes", true},
		{"snapshot --status FILE", "go together", true},
		{"snapshot --status FILE --images FILE", "kuik-peer status -o json", false},
	} {
		args := strings.Fields(c.args)
		for i := range args {
			args[i] = strings.Replace(args[i], "FILE", file, 1)
		}
		_, err := execute(t, "", args...)
		assert.ErrorContains(t, err, c.want, c.args)
		_, misused := errors.AsType[cli.UsageError](err)
		assert.Equal(t, c.misuse, misused, c.args)
	}
	kept, err := os.ReadFile(file)
	require.NoError(t, err)
	assert.Equal(t, text, string(kept))
}

func TestASnapshotOfARealPeerRuns(t *testing.T) {
	up, err := testregistry.Start(testregistry.Options{})
	require.NoError(t, err)
	defer up.Close()
	cfg := node.DefaultConfig()
	cfg.Name, cfg.DataDir, cfg.MeshListen, cfg.MinFree = "solo", t.TempDir(), "127.0.0.1:0", node.Size{}
	cfg.Upstream.Insecure, cfg.SecretFile = []string{up.Address()}, save(t, "secret", secret.Generate())
	peer, err := node.Open(cfg)
	require.NoError(t, err)
	defer peer.Close()
	server := httptest.NewServer(peer.Status())
	defer server.Close()
	assert.Equal(t, "example", simulate(t, succeed(t, "", "snapshot", "--addr", server.URL)).Images[0].Name)

	up.Push("shop/app", "v1", testregistry.NewImage(testregistry.Spec{}))
	ring, err := secret.Load(cfg.SecretFile)
	require.NoError(t, err)
	name := up.Address() + "/shop/app:v1"
	_, err = api.NewClient(server.Listener.Addr().String(), ring).Fetch(t.Context(), api.FetchRequest{Image: name})
	require.NoError(t, err)
	r := simulate(t, succeed(t, "", "snapshot", "--addr", server.URL, "--secret-file", cfg.SecretFile))
	assert.Equal(t, name, r.Images[0].Name)
	assert.Equal(t, []int{1, 1, 0}, []int{r.Images[0].Copies, r.Pulls.OK, int(r.UpstreamBytes)})
}

func TestASnapshotKeepsZonesSizesFactorsAndHolders(t *testing.T) {
	status, err := json.Marshal(api.Status{Name: "n1", Peers: []api.Peer{
		{Name: "n1", Zone: "a", State: "alive", Capacity: 1e9}, {Name: "n2", Zone: "a", State: "draining", Capacity: 2 << 30},
		{Name: "no", State: "alive", Capacity: 1e9}, {Name: "n4", Zone: "b", State: "dead"},
	}})
	require.NoError(t, err)
	images, err := json.Marshal(api.Images{Images: []api.Image{
		{Name: "r/app:v1", Digest: "1", Size: 1000, Wanted: 1, Holders: []string{"n1", "n4"}},
		{Name: "r/app:latest", Digest: "1", Size: 1000, Wanted: 1, Holders: []string{"n1"}},
		{Name: "r/db:v1", Digest: "2", Size: 2048, Wanted: 2, Pinned: true, Holders: []string{"n2", "no"}},
	}})
	require.NoError(t, err)
	text := succeed(t, "", "snapshot", "--link", "1 Gbps", "--status",
		save(t, "s", append([]byte("\ufeff"), status...)), "--images", save(t, "i", images))
	s, err := scenario.Parse("", strings.NewReader(text))
	require.NoError(t, err)
	assert.Equal(t, scenario.Pool{Zone: "a", Nodes: 1, Names: []string{"n2"}, Link: 125e6, Disk: 2 << 30}, s.Pools[1])
	assert.Equal(t, []int{3, 1, 2, 2}, []int{s.Nodes(), s.Peer.Replicas, len(s.Images), s.Images[1].Replicas})
	r := simulate(t, text)
	assert.Equal(t, []int{0, 1}, []int{r.Images[0].Copies, r.Images[1].Copies}, "zone a has died")
}
