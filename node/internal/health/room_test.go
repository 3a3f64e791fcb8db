package health_test

import (
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
)

func TestAnImageThatIsTooLargeIsReportedWithASizeThatHoldsIt(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		small := c.Add(nodetest.MaxSize(2 << 20))
		image := c.Push("v1", testregistry.NewImage(testregistry.Spec{Layers: []int64{3 << 20, 1 << 20}}))
		_, err := small.Pull("v1", "")
		require.NoError(t, err)
		var match []string
		c.Await("the image is reported", func() bool {
			status, _ := nodetest.Get[api.Status](t, small.StatusPort, "/status")
			for _, problem := range status.Problems {
				if problem.Code == api.CodeNoRoom {
					match = regexp.MustCompile(`too large for every peer.* peer.maxSize of (\d+)Mi`).FindStringSubmatch(problem.Message)
				}
			}
			return match != nil
		})
		mebibytes, err := strconv.ParseInt(match[1], 10, 64)
		require.NoError(t, err)
		assert.Less(t, mebibytes, int64(8))
		large := c.Add(nodetest.MaxSize(mebibytes << 20))
		c.Await("a peer of that size has it", func() bool { return large.Stores(image) })
	})
}
