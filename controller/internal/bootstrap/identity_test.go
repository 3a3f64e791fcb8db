package bootstrap

import (
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
)

func TestAKeyIsCreatedOnceAndNeverReplaced(t *testing.T) {
	cluster := fixture.Cluster(t)
	key := client.ObjectKey{Namespace: "system", Name: "key"}
	log := slog.New(slog.DiscardHandler)
	first := AwaitIdentity(t.Context(), cluster, key, "paris", log)
	assert.Equal(t, first.Fingerprint(), AwaitIdentity(t.Context(), cluster, key, "paris", log).Fingerprint())

	damaged := Generated(key.Namespace, key.Name)
	damaged.Data = map[string][]byte{keyEntry: []byte("not a key")}
	require.NoError(t, cluster.Update(t.Context(), damaged))
	_, err := readOrCreateIdentity(t.Context(), cluster, key, "paris")
	require.ErrorContains(t, err, "is damaged")
}
