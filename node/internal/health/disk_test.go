package health_test

import (
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/disk/disktest"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
)

func TestAPeerWithAStalledDiskAnswersAndSaysSo(t *testing.T) {
	for name, stall := range map[string]func(*disktest.Disk){
		"frozen": (*disktest.Disk).Freeze,
		"hung":   (*disktest.Disk).Hang,
		"slow":   func(d *disktest.Disk) { d.Delay(3 * time.Second) },
	} {
		t.Run(name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				peers := c.AddPeers(2)
				healthy, sick := peers[0], peers[1]
				image := c.Push("v1", nodetest.NewImage(1))
				healthy.Prefetch("v1", "")
				require.Len(t, c.Holders(image), 2)

				stall(sick.Disk)
				for what, call := range map[string]func(){
					"pin":    func() { sick.Pin("v1", 0) },
					"census": func() { assert.Empty(t, listImages(t, healthy).Silent) },
					"activity": func() {
						_, status := nodetest.Get[api.Activity](t, sick.StatusPort, "/status/activity")
						assert.Equal(t, http.StatusOK, status)
					},
				} {
					start := time.Now()
					call()
					assert.Less(t, time.Since(start), 1500*time.Millisecond, what)
				}
				reported := func() bool { return slices.Contains(problemCodes(t, sick), api.CodeDiskSlow) }
				offersRoom := func() bool { return healthy.Mesh.View().Member(sick.Name).Room > 0 }
				c.Await("the peer reports its disk and takes no replicas", func() bool { return reported() && !offersRoom() })
				assert.NotContains(t, problemCodes(t, healthy), api.CodeDiskSlow)

				sick.Disk.Recover()
				c.Await("the peer has recovered", func() bool { return !reported() && offersRoom() })
				assert.True(t, sick.Stores(image))
			})
		})
	}
}
