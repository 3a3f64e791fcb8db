package pins

import (
	"testing"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

func TestGoldenChange(t *testing.T) {
	pin := record.Pin{Repo: "docker.io/library/nginx", Tag: "1.27", Replicas: 2}
	golden.Call[change, changeReply](t, "pins.change",
		change{Owner: "cli", Clear: true, Remove: []record.Pin{pin}, Add: []record.Pin{pin}},
		changeReply{Set: &record.PinSet{Owner: "cli", Version: 2, Time: 1_700_000_000_000}, Status: 404, Message: "no such pin"})
}
