package sim_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/sim"
)

// Scripts read these keys, which say "copy" where the text output says "replica".
func TestTheJSONKeepsItsReleasedKeysForReplicas(t *testing.T) {
	text, err := json.Marshal(sim.Result{Images: []sim.Image{{}}})
	require.NoError(t, err)
	for _, key := range []string{"copies", "fewestCopies", "copiesMade", "copiesEvicted", "imagesEverWithoutCopy"} {
		assert.Contains(t, string(text), `"`+key+`":`)
	}
}
