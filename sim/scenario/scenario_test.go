package scenario

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

const sample = `zones:
  - {name: east, nodes: 50, link: 10Gbit, disk: 100GiB}
  - {name: west, nodes: 25, link: 1Gbit, pool: spot}
upstream: {link: 1Gbit}
layers: {base: 50MB}
images:
  - {name: app, layers: [base, 600MiB]}
events:
  - {at: 7m, pull: app, nodes: all}
  - {at: 5m, upstream: down}
  - {at: 6m, kill: {zone: east}}
`

func parse(text string) (*Scenario, error) { return Parse("f.yaml", strings.NewReader(text)) }

func testUnits[T any](t *testing.T, parse func(string) (T, error), good map[string]T, bad map[string]string) {
	t.Helper()
	for text, want := range good {
		got, err := parse(text)
		assert.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for text, cure := range bad {
		_, err := parse(text)
		assert.ErrorContains(t, err, cure, text)
	}
}

func TestUnitsAsPeopleTypeThem(t *testing.T) {
	testUnits(t, ParseRate,
		map[string]Rate{
			"10Gbit": 1.25e9, "10 Gbps": 1.25e9, "10gbit": 1.25e9, "10 Gb/s": 1.25e9, "10GbE": 1.25e9,
			"2.4 Gbit/s": 3e8, "300MB/s": 3e8, "300 MBps": 3e8, "1 MiB/s": 1 << 20,
		},
		map[string]string{
			"10G": "write 10Gbit or 10GB/s", "10GB": "bits or bytes", "10gb/s": "bits or bytes", "10GBPS": "bits or bytes",
			"10": "no unit", "10Gbti": `"Gbit"`, "0Gbit": "from 1kB/s", "-1Gbit": "a number",
		})
	testUnits(t, parseSize,
		map[string]int64{"3GB": 3e9, "3 gb": 3e9, "100Gi": 100 << 30, "1.5 GiB": 3 << 29, "20G": 20e9, "512 bytes": 512, ".5kB": 500},
		map[string]string{
			"3Gb": "write 3GB", "100m": "write 100MB or 100MiB", "1,5GB": "comma", "600": "no unit",
			"3Gbit": "unknown unit", "3GBi": "did you mean", "9999999PB": "to 1PiB",
		})
	testUnits(t, parseDuration,
		map[string]time.Duration{
			"0": 0, "90 s": 90 * time.Second, "5min": 5 * time.Minute, "1h 30m": 90 * time.Minute,
			"1.5 Hours": 90 * time.Minute, "2d": 48 * time.Hour,
		},
		map[string]string{
			"5": "with a unit", "5M": "months", "5mni": `"min"`, "31d": "30 days", "1:30": "with a unit", "-5s": "with a unit",
		})
	testUnits(t, parseFrequency,
		map[string]Frequency{"100/6h": {100, 6 * time.Hour, false}, "5% per hour": {5, time.Hour, true}},
		map[string]string{"10": "such as 10/h", "1/0s": "zero", "NaN/h": "such as"})
	testUnits(t, parseCount, map[string]int{"5,000": 5000, "5_000": 5000, "010": 10},
		map[string]string{"2.600": "whole number", "0": "from 1", "99999999999999999999": "limits"})
}

func TestAScenarioIsReadWithItsDefaultsAndItsEventsInOrder(t *testing.T) {
	s, err := parse(sample + "  - {at: 8m, join: {zone: west, nodes: 2}}\n")
	require.NoError(t, err)
	assert.Equal(t, Pool{Zone: "west", Name: "spot", Nodes: 25, Link: 125e6, Disk: 100 << 30}, s.Pools[1])
	assert.Equal(t, []Layer{{"base", 50e6}, {"", 600 << 20}}, s.Images[0].Layers)
	assert.Equal(t, []Event{
		{5 * time.Minute, Down},
		{6 * time.Minute, Kill{Selector: Selector{Zone: "east", Nodes: All}}},
		{7 * time.Minute, Pull{Images: []int{0}, Selector: Selector{Nodes: All}}},
		{8 * time.Minute, Join{Pool{Zone: "west", Nodes: 2, Link: 125e6, Disk: 100 << 30}}},
	}, s.Events)
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want, err := parse(sample)
	require.NoError(t, err)
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	require.NoError(t, err)
	merged := strings.NewReplacer("- {name: east", "- &east {name: east", "{name: west", "{<<: *east, name: west").Replace(sample)
	for _, text := range []string{
		"\ufeff" + sample, strings.ReplaceAll(sample, "\n", "  \r\n"), wide, "---\n" + sample + "---\n",
		merged, strings.Replace(sample, "10Gbit", "10\u00a0Gbit", 1),
	} {
		got, err := parse(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, got)
	}
}

func TestMistakesAreNamedWithTheirLineAndACure(t *testing.T) {
	for _, c := range []struct{ old, new, want string }{
		{"nodes: 25", "ndoes: 25", `f.yaml:3: unknown key "ndoes" in a zone; did you mean "nodes"?`},
		{"upstream: {", "upstrem: {", `f.yaml:4: unknown key "upstrem" in a scenario; did you mean "upstream"?`},
		{"nodes: 50", "nodes: 5,000", `f.yaml:2: unknown key "000" in a zone; a comma ends a value here`},
		{"nodes: 50", "nodes:50", "put a space after the colon"},
		{"10Gbit", "10G", `f.yaml:2: link: "10G": that could be bits or bytes`},
		{"zone: east", "zone: eats", `f.yaml:11: zone: "eats": unknown zone; did you mean "east"?`},
		{"zone: east", "pool: gpu", "unknown pool; use one of spot"},
		{"zone: east", "node: east-51", `unknown node; did you mean "east-`},
		{"kill: {zone: east}", "kill: {}", "f.yaml:11: kill needs to know which nodes"},
		{"kill: {zone: east}", "kill: {zone: east}, nodes: 2", "go within its braces"},
		{"kill: {zone: east}", "kill: all, heal: all", "make them two events"},
		{"kill: {zone: east}", "join: {zone: eats, nodes: 1}", `did you mean "east"?`},
		{"kill: {zone: east}", "churn: {rate: 5/h}", `churn needs "for"`},
		{"pull: app", "pull: ap", `f.yaml:9: pull: "ap": unknown image; did you mean "app"?`},
		{"[base,", "[bsae,", `did you mean "base"?`},
		{"[base, 600MiB]", "[]", "needs at least one layer"},
		{"upstream: down", "upstream: dwon", `did you mean "down"?`},
		{"at: 5m, ", "", `f.yaml:10: an event needs "at"`},
		{"layers: {", "upstream: {}\nlayers: {", `f.yaml:5: "upstream" is also on line 4`},
		{"layers: {", "until: 1m\nlayers: {", "raise until"},
		{"  - {name: west", "\t- {name: west", "f.yaml:3: not valid YAML"},
		{"events:", "---\nevents:", "keep one scenario in a file"},
		{sample, "# nothing", "f.yaml is empty"},
		{sample, "&a {<<: *a}", "must be keys with values"},

		{"nodes: 50", "nodes: 2000000", "f.yaml:2: this makes 2000000 nodes, and the limit is 20000"},
		{"name: app", "name: app, count: 20000", "the limit is 10000"},
		{"kill: {zone: east}", "churn: {rate: 10/s, for: 1d}", "counting those that join or churn, and the limit is 20,000"},
		{"600MiB", "600TB", "check the units"},
		{"[base, 600MiB]", "[" + strings.Repeat("1MB,", 127) + "], count: 200", "downloads of layers, and the limit is 1,000,000"},
		{sample, strings.Repeat("#", maxFileSize+1), "larger than the limit"},
	} {
		_, err := parse(strings.Replace(sample, c.old, c.new, 1))
		assert.ErrorContains(t, err, c.want)
	}
}

func TestScalingKeepsProportionsAndLeavesTheOriginal(t *testing.T) {
	s, err := parse(sample)
	require.NoError(t, err)
	for nodes, want := range map[int][]int{2: {1, 1}, 10: {7, 3}, 3000: {2000, 1000}} {
		scaled, err := s.WithNodes(nodes)
		require.NoError(t, err)
		assert.Equal(t, want, []int{scaled.Pools[0].Nodes, scaled.Pools[1].Nodes})
	}
	assert.Equal(t, 75, s.Nodes())
	for _, nodes := range []int{1, maxNodes + 1} {
		_, err = s.WithNodes(nodes)
		assert.Error(t, err)
	}
}

func FuzzParse(f *testing.F) {
	for _, name := range Examples() {
		text, err := Example(name)
		require.NoError(f, err)
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, err := parse(text)
		if err != nil {
			require.True(t, strings.HasPrefix(err.Error(), "f.yaml"), err)
			return
		}
		require.Positive(t, s.Nodes())
		for _, event := range s.Events {
			require.NotNil(t, event.Action)
		}
	})
}
