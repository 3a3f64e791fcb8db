package registries

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/login"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

func TestGoldenGrantHashes(t *testing.T) {
	keychain, err := login.New(login.Config{})
	require.NoError(t, err)
	o := New(nil, keychain, metrics.New())
	repo := ref.Repository{Registry: "docker.io", Path: "team/app"}
	ofCaller := o.Credentials(repo, oci.Credential{Username: "user", Password: "pass \"wörd\"", IdentityToken: "refresh", RegistryToken: "bearer"})[0]
	golden.Equal(t, "grant-of-caller", o.GrantHash(repo, ofCaller))

	config := filepath.Join(t.TempDir(), "config.json")
	require.NoError(t, os.WriteFile(config, []byte(`{"auths": {"docker.io": {"username": "peer", "password": "password"}}}`), 0o600))
	keychain, err = login.New(login.Config{DockerConfig: config})
	require.NoError(t, err)
	o = New(nil, keychain, metrics.New())
	own := o.Credentials(repo, oci.Credential{})[0]
	require.False(t, own.Anonymous())
	golden.Equal(t, "grant-of-peer", o.GrantHash(repo, own))
}
