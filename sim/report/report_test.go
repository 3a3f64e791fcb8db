package report

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/sim"
)

func TestARunIsGoodOnlyIfNoPullFailedAndNoImageWasLost(t *testing.T) {
	for _, tc := range []struct {
		ok, failed, lost int
		want             string
		good             bool
	}{
		{2600, 0, 0, "All 2,600 pulls succeeded, and no image was lost.", true},
		{1, 0, 1, "The one pull succeeded, and 1 image was lost.", false},
		{7, 3, 0, "3 of 10 pulls failed, and no image was lost.", false},
		{0, 0, 2, "No pull finished, and 2 images were lost.", false},
	} {
		text, good := summary(&sim.Result{Outcome: sim.Outcome{Pulls: sim.Pulls{OK: tc.ok, Failed: tc.failed}}, ImagesLost: tc.lost})
		assert.Equal(t, tc.want, text)
		assert.Equal(t, tc.good, good, text)
	}
}

func TestSizesHaveThreeDigitsAndPercentagesAreNeverRoundedUp(t *testing.T) {
	assert.Equal(t, "0 B", size(0))
	assert.Equal(t, "1.23 GB", size(1_234_000_000))
	assert.Equal(t, "568 MB", size(567_800_000))
	assert.Equal(t, "95%", percent(0.95))
	assert.Equal(t, "99.999%", percent(0.9999999))
}

func TestALongTableOfImagesKeepsThoseNearestToBeingLost(t *testing.T) {
	r := &sim.Result{Images: []sim.Image{{Name: "never pulled"}}}
	for i := maxRows + 5; i > 0; i-- {
		r.Images = append(r.Images, sim.Image{Name: fmt.Sprint("image-", i), FewestCopies: i, History: []sim.Count{{}}})
	}
	rows := images(r)
	require.Len(t, rows, 1+maxRows+1)
	assert.Equal(t, "image-1", rows[1][0])
	assert.Equal(t, []string{"and 5 more"}, rows[len(rows)-1])
}

func TestAnAxisCoversItsValuesWithFewTicks(t *testing.T) {
	for _, most := range []float64{0, 0.3, 59, 4000, 30 * 86400} {
		x := timeAxis(most)
		assert.LessOrEqual(t, x.place(most), 1.0, most)
		assert.LessOrEqual(t, len(x.ticks), maxTicks+1, most)
	}
	y := countAxis(5000)
	assert.LessOrEqual(t, y.place(5000), 1.0)
	assert.Greater(t, y.place(1)-y.place(0), 0.05, "one replica must look different from none")
}

func TestThePageShowsNamesAsText(t *testing.T) {
	const name = "<script>alert(1)</script>"
	page, err := HTML(&sim.Result{Title: name, Images: []sim.Image{{Name: name, History: []sim.Count{{}}}}, Trace: &sim.Trace{}})
	require.NoError(t, err)
	assert.NotContains(t, string(page), name)
	assert.Contains(t, string(page), "&lt;script&gt;alert(1)")
}

func TestASweepRecommendsAFactorOrSaysWhyItCannot(t *testing.T) {
	for _, tc := range []struct {
		runs, replicas int
		want           string
	}{
		{59, 3, "use replicas: 3."},
		{10, 0, "give --seeds 59 or more"},
		{59, 0, "no factor tried is shown to survive 95% of runs"},
	} {
		var text strings.Builder
		require.NoError(t, Sweep(&text, &sim.SweepResult{
			Target: 0.95, Confidence: 0.95, SeedsNeeded: 59,
			Rows: []sim.SweepRow{{Runs: tc.runs}}, Recommendations: []sim.Recommendation{{Nodes: 5, Replicas: tc.replicas}},
		}))
		assert.Contains(t, text.String(), tc.want)
	}
}
