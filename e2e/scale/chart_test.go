//go:build e2e

package scale

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/tools"
)

// render returns a chart's manifests for the values of a YAML document.
func render(t *testing.T, chart, values string, flags ...string) (string, error) {
	t.Helper()
	helm := tools.Testbed("helm")
	if _, err := os.Stat(helm); err != nil {
		_, err := proc.Output(netlab.Local(), exec.CommandContext(t.Context(), "../testbed/cluster", "install"))
		require.NoError(t, err)
	}
	file := filepath.Join(t.TempDir(), "values.yaml")
	require.NoError(t, os.WriteFile(file, []byte(values), 0o600))
	arguments := []string{"template", "kuik-mesh", chart, "-n", "kuik-system", "--set", "image.repository=registry.example/kuik", "-f", file}
	return proc.Output(netlab.Local(), exec.CommandContext(t.Context(), helm, append(arguments, flags...)...))
}

// submatches returns the first group of each match.
func submatches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func TestChartGivesGoFourFifthsOfTheMemoryLimit(t *testing.T) {
	const variable = `name: GOMEMLIMIT, value: "(\d+)"`
	withLimit := func(limit string) string {
		return fmt.Sprintf("{peer: {resources: {limits: {memory: %[1]s}}}, controller: {resources: {limits: {memory: %[1]s}}}}", limit)
	}
	for _, limit := range []string{
		`512Mi`, `1.5Gi`, `.5Gi`, `+2Gi`, `524288Ki`, `1Ti`, `500M`, `2G`, `900000k`, `1E`, `1e9`, `"129e6"`, `"12E8"`,
		`536870912`, `"536870912"`, `600000000000m`,
	} {
		var quantity resource.Quantity
		require.NoError(t, quantity.UnmarshalJSON([]byte(limit)))
		want := fmt.Sprint(goMemoryLimit(quantity.Value()))
		rendered, err := render(t, chart, withLimit(limit))
		require.NoError(t, err, limit)
		assert.Equal(t, []string{want, want}, submatches(variable, rendered), limit)
	}
	for _, none := range []string{`null`, `0`, `0Mi`} {
		rendered, err := render(t, chart, withLimit(none))
		require.NoError(t, err, none)
		assert.NotContains(t, rendered, "GOMEMLIMIT", none)
	}
	rendered, err := render(t, chart, "peer: {extraEnv: [{name: GOMEMLIMIT, value: 300MiB}]}", "--show-only", "templates/peer.yaml")
	require.NoError(t, err)
	assert.Len(t, submatches("(GOMEMLIMIT)", rendered), 1, "the operator's value replaces the chart's")
	assert.Contains(t, rendered, "300MiB")

	_, err = render(t, chart, withLimit("512MB"))
	assert.ErrorContains(t, err, `"512MB", which is not a quantity`)
}

func TestChartBoundsTheSurge(t *testing.T) {
	surge := func(chart, values string, flags ...string) []string {
		rendered, err := render(t, chart, values, flags...)
		require.NoError(t, err)
		return submatches(`maxUnavailable: 0, maxSurge: "?([^"}]+)`, rendered)
	}
	assert.Equal(t, []string{"1%"}, surge(chart, "{}"), "where the cluster cannot be read")
	assert.Equal(t, []string{"10%"}, surge(chart, "peer: {maxSurge: 10%}"))

	// Helm checks every object with the API server, so this copy of the chart has none.
	bare := t.TempDir()
	require.NoError(t, os.CopyFS(bare, os.DirFS(chart)))
	objects, err := filepath.Glob(bare + "/templates/*.yaml")
	require.NoError(t, err)
	for _, file := range objects {
		require.NoError(t, os.Remove(file))
	}
	const comment = `# {maxUnavailable: 0, maxSurge: {{ include "kuik.maxSurge" . }}}`
	require.NoError(t, os.WriteFile(bare+"/templates/surge.yaml", []byte(comment), 0o600))
	for nodes, want := range map[int]string{0: "1%", 3: "10%", 500: "10%", 501: "50", 5000: "50"} {
		assert.Equal(t, []string{want}, surge(bare, "{}", clusterOf(t, nodes)...), "%d nodes", nodes)
	}
	assert.Equal(t, []string{"200"}, surge(bare, "peer: {maxSurge: 200}", clusterOf(t, 5000)...))
}

// clusterOf returns the flags with which helm reads a cluster whose peers run on so many nodes. Its API server is
// a fake, because the DaemonSet's status is all that matters and a real cluster would need the nodes.
func clusterOf(t *testing.T, nodes int) []string {
	replies := map[string]string{
		"/version": `{"major": "1", "minor": "34", "gitVersion": "v1.34.0"}`,
		"/api":     `{"kind": "APIVersions", "versions": []}`,
		"/apis":    `{"kind": "APIGroupList", "groups": [{"name": "apps", "versions": [{"groupVersion": "apps/v1", "version": "v1"}]}]}`,
		"/apis/apps/v1": `{"kind": "APIResourceList", "groupVersion": "apps/v1",
			"resources": [{"name": "daemonsets", "kind": "DaemonSet", "namespaced": true, "verbs": ["get"]}]}`,
		"/apis/apps/v1/namespaces/kuik-system/daemonsets/kuik-mesh-peer": fmt.Sprintf(
			`{"apiVersion": "apps/v1", "kind": "DaemonSet", "status": {"desiredNumberScheduled": %d}}`, nodes),
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		reply, found := replies[r.URL.Path]
		if !found {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, reply)
	}))
	t.Cleanup(server.Close)
	return []string{"--dry-run=server", "--kubeconfig", os.DevNull, "--kube-apiserver", server.URL}
}
