//go:build e2e && linux

package faults

import (
	"net/netip"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
)

func TestDoctorNamesThePortThatAFirewallCloses(t *testing.T) {
	ctx := t.Context()
	_, hosts := mesh.Hosts(t, 4)
	s := prepare(t, hosts[0], mesh.Config{Hosts: hosts[1:]})
	require.NoError(t, s.Start(ctx))
	doctor := func(peer int) (string, error) {
		return s.Peers[peer].Command(ctx, "doctor", "--host-root", t.TempDir())
	}
	out, err := doctor(0)
	require.NoError(t, err, out)
	assert.Contains(t, out, "all open, both ways, with 2 of 2 other peers")
	assert.Regexp(t, `ok +endpoint`, out)

	// Gossip still passes, so the mesh looks healthy.
	blobs := int(netip.MustParseAddrPort(s.Peers[2].MeshAddress).Port()) + 2
	require.NoError(t, s.Peers[2].Host.Block(blobs))
	for peer, direction := range map[int]string{0: "from this peer to n2", 2: "to this peer from n0, n1"} {
		out, err = doctor(peer)
		require.Error(t, err)
		assert.Contains(t, out+err.Error(), "TCP "+strconv.Itoa(blobs)+" closed "+direction)
	}
}
