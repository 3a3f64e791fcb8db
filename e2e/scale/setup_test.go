//go:build e2e

package scale

import (
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
)

const (
	chart = "../../charts/kuik-mesh"
	// These are the defaults of --peer-timeout and --replicas.
	peerTimeout = 400 * time.Millisecond
	replicas    = 3
)

var (
	peerBinary string
	zones      = []string{"eu-west-1a", "eu-west-1b", "eu-west-1c"}
)

func TestMain(m *testing.M) { os.Exit(mesh.Main(m, &peerBinary)) }

func isFull() bool { return os.Getenv("KUIK_SCALE") == "full" }

func bySize[T int | int64 | time.Duration](quick, full T) T {
	if isFull() {
		return full
	}
	return quick
}

// setting returns the number in a variable, or the default if that is not set.
func setting(t *testing.T, variable string, byDefault int) int {
	t.Helper()
	text := os.Getenv(variable)
	if text == "" {
		return byDefault
	}
	number, err := strconv.Atoi(text)
	require.NoError(t, err, "%s must be a whole number", variable)
	require.Positive(t, number, variable)
	return number
}

// chartMemory returns the chart's default memory limit for a peer, and the environment that goes with it.
func chartMemory(t *testing.T) (limit int64, env []string) {
	t.Helper()
	text, err := os.ReadFile(chart + "/values.yaml")
	require.NoError(t, err)
	var values struct {
		Peer struct {
			Resources struct {
				Limits struct{ Memory resource.Quantity }
			}
		}
	}
	require.NoError(t, yaml.Unmarshal(text, &values))
	limit = values.Peer.Resources.Limits.Memory.Value()
	require.Positive(t, limit)
	return limit, []string{fmt.Sprint("GOMEMLIMIT=", goMemoryLimit(limit))}
}

// goMemoryLimit is what the chart derives from a container's limit. A test of the chart checks that.
func goMemoryLimit(limit int64) int64 { return limit - limit/5 }

func mebibytes(bytes int64) float64 { return float64(bytes) / (1 << 20) }
