package surface

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"
)

// edit is one change to a released text. It must cause a break whose message contains want, or none if want is empty.
type edit struct{ old, new, want string }

func checkEdits(t *testing.T, released string, breaks func(released, current string) []string, edits ...edit) {
	t.Helper()
	for _, e := range edits {
		require.Contains(t, released, e.old)
		found := breaks(released, strings.ReplaceAll(released, e.old, e.new))
		if e.want == "" {
			assert.Empty(t, found, "%q to %q", e.old, e.new)
		} else {
			assert.Contains(t, strings.Join(found, "\n"), e.want, "%q to %q", e.old, e.new)
		}
	}
}

func observing(t *testing.T, add func(s Surface, text string) error) func(released, current string) []string {
	return func(released, current string) []string {
		before, after := Surface{}, Surface{}
		require.NoError(t, add(before, released))
		require.NoError(t, add(after, current))
		return Breaks(before, after)
	}
}

func decode(t *testing.T, text string) map[string]any {
	var decoded map[string]any
	require.NoError(t, yaml.Unmarshal([]byte(text), &decoded))
	return decoded
}

func TestHelpIsReadAsCobraPrintsIt(t *testing.T) {
	root := &cobra.Command{Use: "tool"}
	root.PersistentFlags().StringP("namespace", "n", "system", "where it is (default: another)")
	pull := &cobra.Command{Use: "pull IMAGE", Run: func(*cobra.Command, []string) {}}
	pull.Flags().Bool("pin", false, "keep it")
	pull.Flags().Int("replicas", 3, "copies")
	pull.AddCommand(&cobra.Command{Use: "all", Run: pull.Run})
	root.AddCommand(pull)

	command, err := ParseHelp([]string{"tool", "pull"}, pull.UsageString())
	require.NoError(t, err)
	assert.Equal(t, Command{Path: []string{"tool", "pull"}, Subcommands: []string{"all"}, NeedsArgument: true, Flags: []Flag{
		{Name: "pin"}, {Name: "replicas", Type: "int", Default: "3"}, {Name: "namespace", Shorthand: "n", Type: "string", Default: `"system"`},
	}}, command)
	_, err = ParseHelp([]string{"tool"}, "some other form of help")
	assert.Error(t, err)
}

func TestFlagBreaks(t *testing.T) {
	const help = "Flags:\n  -o, --output text|json   form (default text)\n      --replicas int   copies (default 3)\n      --pin   keep\n"
	add := func(s Surface, help string) error {
		command, err := ParseHelp([]string{"tool"}, help)
		s.AddCommand(command)
		return err
	}
	checkEdits(t, help, observing(t, add),
		edit{"keep\n", "keep it\n      --new   more\n", ""},
		edit{"text|json", "text|json|yaml", ""},
		edit{"text|json", "text|yaml", "--output, choice json: removed"},
		edit{"--pin", "--keep", "flag tool --pin, type: removed"},
		edit{"-o,", "-f,", "--output, shorthand: changed"},
		edit{" int ", " string ", "--replicas, type: changed"},
		edit{"default 3", "default 2", `--replicas, default: changed from "3" to "2"`},
		edit{"keep\n", "keep (default true)\n", "--pin, default: changed"},
	)
}

func TestJSONBreaks(t *testing.T) {
	add := func(s Surface, text string) error { return s.AddJSON("images", []byte(text)) }
	checkEdits(t, `{"images": [{"size": 1, "holders": []}]}`, observing(t, add),
		edit{`"size": 1`, `"size": 2, "new": true`, ""},
		edit{`"size"`, `"bytes"`, "$.images[].size: removed"},
		edit{`1`, `"1"`, "$.images[].size: changed"},
		edit{`[]`, `null`, "$.images[].holders: removed"},
	)
}

func TestGoTypeBreaks(t *testing.T) {
	const source = `package api
		import "time"
		type Status struct { base; Peers []peer 'json:"peers"'; Next *Status 'json:"next,omitempty"' }
		type base struct { Since time.Time 'json:"since"' }
		type peer struct { Room int64 'json:"room"' }`
	add := func(s Surface, source string) error {
		root := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(root, "go.mod"), []byte("module example.com/api\ngo 1.26\n"), 0o600))
		require.NoError(t, os.WriteFile(filepath.Join(root, "api.go"), []byte(strings.ReplaceAll(source, "'", "`")), 0o600))
		return s.AddGoTypes(t.Context(), root)
	}
	checkEdits(t, source, observing(t, add),
		edit{"base", "renamed", ""},
		edit{"Room int64", "New bool; Room int64", ""},
		edit{`"room"`, `"free"`, "Status: $.peers[].room: removed"},
		edit{`"room"`, `"room,omitempty"`, "$.peers[].room, always present: removed"},
		edit{"int64", "string", "$.peers[].room: changed"},
		edit{"time.Time", "time.Duration", "$.since, type time.Time: removed"},
	)
}

func TestMetricBreaks(t *testing.T) {
	const scrape = "# TYPE kuik_problem gauge\nkuik_problem{code=\"Alone\",version=\"1\"} 0\n"
	add := func(s Surface, scrape string) error { return s.AddMetrics(scrape, "version") }
	checkEdits(t, scrape, observing(t, add),
		edit{"\"1\"} 0\n", "\"2\"} 1\nkuik_problem{code=\"New\",version=\"2\"} 0\nkuik_new 1\n", ""},
		edit{"kuik_problem", "kuik_fault", "metric kuik_problem, type: removed"},
		edit{"gauge", "counter", "metric kuik_problem, type: changed"},
		edit{"code=", `zone="a",code=`, "metric kuik_problem, labels: changed"},
		edit{"Alone", "Isolated", `kuik_problem{code="Alone"}: removed`},
	)
}

func TestRouteBreaks(t *testing.T) {
	source := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(source, "routes.go"), []byte(`handle("GET /status"); const pins = "/v1/pins"`), 0o600))
	paths, err := Paths(source)
	require.NoError(t, err)
	add := func(s Surface, patterns string) error {
		routes := http.NewServeMux()
		for pattern := range strings.SplitSeq(patterns, ",") {
			routes.HandleFunc(pattern, func(http.ResponseWriter, *http.Request) {})
		}
		server := httptest.NewServer(routes)
		defer server.Close()
		return s.AddRoutes(t.Context(), "the port", server.Client(), server.URL, paths)
	}
	checkEdits(t, "GET /status,POST /v1/pins", observing(t, add),
		edit{"GET /status", "GET /status,GET /v1/pins", ""},
		edit{"/status", "/state", "route GET /status of the port: removed"},
		edit{"POST", "PUT", "route POST /v1/pins of the port: removed"},
	)
}

func TestDefaultBreaks(t *testing.T) {
	add := func(s Surface, text string) error {
		s.AddDefaults("", decode(t, text))
		return nil
	}
	checkEdits(t, `{peer: {expiry: 720h, join: [], labels: {}}}`, observing(t, add),
		edit{"expiry: 720h", `new: 1, expiry: "720h"`, ""},
		edit{"720h", "24h", "peer.expiry: changed"},
		edit{"[]", "[a]", "peer.join: changed"},
		edit{", labels: {}", "", "peer.labels: removed"},
	)
}

func TestSchemaBreaks(t *testing.T) {
	const schema = `{type: object, required: [mode], definitions: {port: {type: integer, maximum: 100}}, properties: {
  port: {$ref: "#/definitions/port"}, mode: {enum: [a, b], default: a}, hosts: {type: array, items: {type: string, pattern: ^x}}}}`
	breaks := func(released, current string) []string {
		return SchemaBreaks("values", decode(t, released), decode(t, current))
	}
	checkEdits(t, schema, breaks,
		edit{"mode: {", "new: {type: string}, mode: {description: text, ", ""},
		edit{`{$ref: "#/definitions/port"}`, "{type: [integer, string], maximum: 200}", ""},
		edit{"[a, b]", "[b, c, a]", ""},
		edit{"^x", "^x|^y", ""},
		edit{"required: [mode], ", "", ""},
		edit{"hosts", "names", "$.hosts: removed"},
		edit{"[mode]", "[mode, port]", `"port" is newly required`},
		edit{"integer", "string", "$.port: type changed"},
		edit{"maximum: 100", "maximum: 99", "$.port: maximum changed from 100 to 99"},
		edit{"maximum: 100", "maximum: 100, minimum: 1", "$.port: minimum changed"},
		edit{", maximum: 100", "", "$.port: maximum changed"},
		edit{"[a, b]", "[a]", "$.mode: enum changed"},
		edit{"default: a", "default: b", "$.mode: default changed"},
		edit{"^x", "^xy", "$.hosts[]: pattern changed"},
		edit{"type: object", "type: object, additionalProperties: false", "additionalProperties changed"},
	)
}

func TestCRDBreaks(t *testing.T) {
	const manifests = `
kind: Service
spec: {ports: [{port: 443}]}
---
kind: CustomResourceDefinition
metadata: {name: sets.example}
spec:
  scope: Cluster
  names: {kind: Set, shortNames: [st]}
  versions:
    - name: v1
      served: true
      subresources: {status: {}}
      additionalPrinterColumns: [{name: Copies, type: string}]
      schema:
        openAPIV3Schema:
          properties:
            copies: {x-kubernetes-int-or-string: true, x-kubernetes-validations: [{rule: self == oldSelf, message: fixed}]}
`
	breaks := func(released, current string) []string {
		before, err := ParseCRDs(released)
		require.NoError(t, err)
		after, err := ParseCRDs(current)
		require.NoError(t, err)
		return CRDBreaks(before, after)
	}
	checkEdits(t, manifests, breaks,
		edit{"message: fixed", "message: it cannot change", ""},
		edit{"copies: {", "copies: {anyOf: [{type: integer}, {type: string}], ", ""},
		edit{"sets.example", "others.example", "CRD sets.example/v1: removed"},
		edit{"Cluster", "Namespaced", "scope: changed"},
		edit{"[st]", "[]", "name st: removed"},
		edit{"served: true", "served: false", "sets.example/v1: changed"},
		edit{"{status: {}}", "{}", "subresource status: removed"},
		edit{"Copies", "Replicas", "printer column Copies: removed"},
		edit{"copies:", "replicas:", "sets.example/v1 $.copies: removed"},
		edit{"self == oldSelf", "self >= oldSelf", "$.copies: x-kubernetes-validations changed"},
	)
}
