package placement

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestGoldenPlacement(t *testing.T) {
	var peers []Peer
	for i := range 12 {
		peers = append(peers, Peer{
			Name: fmt.Sprint("node-", i), Zone: fmt.Sprint("zone-", i%3), Capacity: int64(1+i%4) << 30, Durable: i%5 == 0,
		})
	}
	var text strings.Builder
	for i := range 8 {
		repo := fmt.Sprint("docker.io/team/app-", i)
		text.WriteString(repo)
		for _, peer := range Place(repo, peers, 4) {
			text.WriteString(" " + peer.Name)
		}
		text.WriteString("\n")
	}
	golden.Equal(t, "placement", text.String())
}
