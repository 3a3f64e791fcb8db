package download

import (
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/node/internal/linkspeed"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
)

func TestGoldenProgress(t *testing.T) {
	repo := ref.Repository{Registry: "docker.io", Path: "library/nginx"}
	key := Request{Repo: repo, Item: record.Item{Digest: digest.FromString("layer")}}.key()
	golden.Call[coordinator.Key, schedule.Progress](t, "blob.progress", key, schedule.Progress{Found: true, Complete: true, Available: 5 << 30})
	golden.CBOR(t, "blob.progress.waiting", schedule.Progress{Found: true, Available: 1 << 20, Waiting: 2})
}

func TestGoldenSlowTransfer(t *testing.T) {
	request := slowTransfer{
		Key: coordinator.Key{Scope: "docker.io", Digest: digest.FromString("layer").String()}, Offset: 3 << 20, Rate: 1 << 20,
		Receiver: linkspeed.Load{Peak: 2 << 20, Transfers: 2},
	}
	golden.Call[slowTransfer, senderState](t, "blob.speed", request, senderState{Backlog: true, Sender: linkspeed.Load{Peak: 5 << 30, Transfers: 1}})
}

func TestGoldenLabels(t *testing.T) {
	for name, want := range map[string]label{
		"label-public":  {repo: "docker.io/library/nginx", public: true},
		"label-private": {repo: "[::1]:5000/team/app"},
	} {
		assert.Equal(t, want, parseLabel(golden.Equal(t, name, want.String())))
	}
}
