package kube

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestGoldenZoneFiles(t *testing.T) {
	in := func(dir string) *Cluster { return &Cluster{config: Config{ZoneFile: filepath.Join(dir, "zone")}} }
	released := in(golden.EqualDirectory(t, "data", func(dir string) {
		require.NoError(t, in(dir).save(Machine{Zone: "eu-west-1a", Durable: true}))
	}))
	assert.Equal(t, "eu-west-1a", released.savedZone())
	assert.FileExists(t, released.durableFile())
}
