package gossip

import (
	"fmt"
	"testing"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
)

func TestGoldenKeys(t *testing.T) {
	n := newNode(t, memnet.New().AddHost("a", memnet.Link{}))
	golden.Equal(t, "gossip-keys", fmt.Sprintf("%x\n", n.keyring.GetKeys()))
}
