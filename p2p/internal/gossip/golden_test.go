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

func TestGoldenMessages(t *testing.T) {
	golden.CBOR(t, "retirement", message{Retirement: &retirement{Name: "node-1", Boot: 1_700_000_000_000_000_001}})
}
