package dht

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestGoldenKeys(t *testing.T) {
	golden.Equal(t, "dht-keys", fmt.Sprintln(contentID("sha256:"+strings.Repeat("ab", 32)), contentID("docker.io/library/nginx")))
}
