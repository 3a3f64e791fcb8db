package authz

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

func TestWhoMayRead(t *testing.T) {
	type readers struct{ public, granted bool }
	for want, statuses := range map[readers][]int{
		{public: true, granted: true}: {0, 404, 408, 429, 500, 502, 503},
		{public: true}:                {401, 403},
		{}:                            {400, 410, 412, 451},
	} {
		for _, status := range statuses {
			kind := registries.KindOf(oci.Errorf(status, "", ""))
			assert.Equal(t, want, readers{allowed(kind, true, false), allowed(kind, false, true)}, status)
			assert.False(t, allowed(kind, false, false), status)
		}
	}
}
