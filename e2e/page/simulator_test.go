//go:build e2e

package page

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/sim"
	"github.com/kuik-mesh/kuik-mesh/sim/report"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

func TestTheSimulatorsReport(t *testing.T) {
	for example, nodes := range map[string]int{"edge-site": 3, "zone-outage": 150, "kraken": 1300} {
		t.Run(example, func(t *testing.T) {
			text, err := scenario.Example(example)
			require.NoError(t, err)
			s, err := scenario.Parse(example, strings.NewReader(text))
			require.NoError(t, err)
			result, err := sim.Run(t.Context(), s, sim.Options{Seed: 1, Compare: true, Trace: true})
			require.NoError(t, err)
			page, err := report.HTML(result)
			require.NoError(t, err)
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(page) }))
			defer server.Close()

			b := open(t, server.URL)
			b.await("#summary", "pulls succeeded, and no image was lost")
			b.await("h2", "Pull times", "Traffic", "Replicas", "spreads", "Against the alternatives")
			assert.Equal(t, nodes, eval[int](b, `document.querySelectorAll('.nodes i').length`))
			b.inspect("simulator-" + example)

			const downloading = `[...document.querySelectorAll('.nodes i:not(.complete, .dead)')].filter(e => e.title.includes(', from ')).length`
			assert.Positive(t, eval[int](b, downloading), "it opens in mid-rollout")
			b.tabTo("#play")
			b.press("\r")
			b.await("#play", "Pause")
			b.await("#play", "Play")
			assert.Zero(t, eval[int](b, downloading))
			assert.Positive(t, eval[int](b, `document.querySelectorAll('.nodes .complete').length`))
		})
	}
}
