package metadata_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

func TestSaveWaitsForABusyDiskAndNotForAFrozenOne(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		save := func(owner string) {
			p.Records.Write(record.Entry{Pins: &record.PinSet{Owner: owner, Version: 1, Time: record.TimestampOf(time.Now())}})
			p.Records.Save()
		}
		onDisk := func(owner string) bool {
			file, err := os.ReadFile(filepath.Join(p.Dir, "records.db"))
			require.NoError(t, err)
			return bytes.Contains(file, []byte(owner))
		}
		p.Disk.Delay(900 * time.Millisecond)
		save("while-busy")
		assert.True(t, onDisk("while-busy"))

		p.Disk.Freeze()
		start := time.Now()
		save("while-frozen")
		save("still-frozen")
		assert.Less(t, time.Since(start), 1200*time.Millisecond)
		assert.False(t, onDisk("while-frozen"))

		p.Disk.Recover()
		c.Await("the records are saved", func() bool { return onDisk("while-frozen") && onDisk("still-frozen") })
	})
}
