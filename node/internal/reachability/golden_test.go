package reachability

import (
	"testing"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestGoldenCalls(t *testing.T) {
	golden.Call[struct{}, struct{}](t, "ping", struct{}{}, struct{}{})
	golden.Call[struct{}, struct{}](t, "blobs.unreachable", struct{}{}, struct{}{})
}
