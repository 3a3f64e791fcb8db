package rank_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

func TestGoldenRanking(t *testing.T) {
	peers := []string{"node-1", "node-2", "node-3", "ip-10-0-0-4.ec2.internal", "node-5", "node-6"}
	var text strings.Builder
	for _, key := range []string{"", "docker.io/library/nginx", "sha256:ab"} {
		prepared := rank.KeyOf(key)
		// The last digits of a logarithm may differ between processors.
		fmt.Fprintf(&text, "%q %v %d %.9g\n", key, rank.Order(key, peers), prepared.Score("node-1"), prepared.Weighted("node-1", 20<<30))
	}
	golden.Equal(t, "ranking", text.String())
}
