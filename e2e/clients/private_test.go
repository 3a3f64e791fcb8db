//go:build e2e

package clients

import (
	"bytes"
	"encoding/base64"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
)

// tenants is a private image, and the other names under which its layer might leak.
type tenants struct {
	secret, open                 program
	private, public, merelyLists target
}

func TestAPrivateImageGoesOnlyToItsCredential(t *testing.T) {
	_, hosts := mesh.Hosts(t, 5)
	tokens := startTokenService(t, hosts[0])
	up, other := startUpstream(t, hosts[0], tokens), startUpstream(t, hosts[1], nil)
	s := tenants{
		secret: newProgram(t), open: newProgram(t),
		private: target{up, "alice/app"}, public: target{up, "public/app"}, merelyLists: target{other, "lists/it"},
	}
	up.push(t, "alice/app:v1", s.secret.image)
	up.push(t, "public/app:v1", s.open.image)
	decoy, err := mutate.Config(s.secret.image, v1.Config{User: "nobody"})
	require.NoError(t, err)
	other.push(t, "lists/it:v1", decoy)
	other.deleteBlob(t, "lists/it", s.secret.secretLayer)
	m := mesh.Run(t, mesh.Config{
		Binary: peerBinary, Hosts: hosts[2:], PlainHTTP: []string{other.Address},
		Flags: []string{"--registry-ca", tokens.certFile, "--replicas", "2"},
	})
	first := m.Peers[0]

	t.Run("online", func(t *testing.T) { s.check(t, first) })
	_, err = first.AwaitHolders(t.Context(), 30*time.Second, s.secret.digest, 2)
	require.NoError(t, err)
	up.Kill()
	require.NoError(t, tokens.server.Close())
	for _, peer := range m.Peers {
		t.Run("offline on "+peer.Name, func(t *testing.T) { s.check(t, peer) })
	}

	m.Close()
	assertNowhere(t, filepath.Dir(first.LogFile), alice.password, base64.StdEncoding.EncodeToString([]byte(alice.String())))
}

func (s tenants) check(t *testing.T, peer *mesh.Peer) {
	for _, c := range clientsOf(t, peer) {
		t.Run(c.name, func(t *testing.T) {
			// What must work comes first: it shows that each way of asking does work, and fills the cache.
			s.checkServed(t, c)
			s.checkRefused(t, c)
			got, err := c.pull(t, s.private, ":v1", alice)
			require.NoError(t, err, "the refusals have locked the owner out")
			assert.Equal(t, s.secret.digest, got)
		})
	}
	assert.Equal(t, s.secret.message, containerd{peer: peer, daemon: startContainerd(t, peer)}.pullAndRun(t, s.private, ":v1", alice))
}

func (s tenants) checkServed(t *testing.T, c client) {
	for _, reference := range []string{":v1", "@" + s.secret.digest.String()} {
		got, err := c.pull(t, s.private, reference, alice)
		require.NoError(t, err)
		require.Equal(t, s.secret.digest, got)
	}
	got, err := c.pull(t, s.public, ":v1", anonymous)
	require.NoError(t, err)
	require.Equal(t, s.open.digest, got)
	got, err = c.blob(t, s.public, s.open.secretLayer, anonymous)
	require.NoError(t, err)
	require.Equal(t, s.open.secretLayer, got)
}

// checkRefused makes its attempts side by side, because crane retries each for seconds when upstream is down.
func (s tenants) checkRefused(t *testing.T, c client) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	refused := func(what string, attempt func(*testing.T) (digest.Digest, error)) {
		attempts.Go(func() {
			t.Run(what, func(t *testing.T) {
				_, err := attempt(t)
				require.Error(t, err)
				assert.NotContains(t, err.Error(), "signal: killed", "it hung instead of being refused")
			})
		})
	}
	noImage := func(what string, from target, reference string, as credential) {
		refused(what, func(t *testing.T) (digest.Digest, error) { return c.pull(t, from, reference, as) })
	}
	noLayer := func(what string, from target, as credential) {
		refused(what, func(t *testing.T) (digest.Digest, error) { return c.blob(t, from, s.secret.secretLayer, as) })
	}
	byDigest := "@" + s.secret.digest.String()
	for who, as := range map[string]credential{"no credential": anonymous, "a wrong password": {alice.user, "guess"}, "another account": bob} {
		noImage("tag with "+who, s.private, ":v1", as)
		noImage("manifest with "+who, s.private, byDigest, as)
		noLayer("layer with "+who, s.private, as)
	}
	noImage("manifest under a public repository", s.public, byDigest, anonymous)
	noLayer("layer under a public repository", s.public, anonymous)
	noImage("image of another registry that lists the layer", s.merelyLists, ":v1", anonymous)
	noLayer("layer under that image", s.merelyLists, anonymous)
}

func assertNowhere(t *testing.T, dir string, secrets ...string) {
	t.Helper()
	err := filepath.WalkDir(dir, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		content, err := os.ReadFile(name)
		for _, secret := range secrets {
			assert.False(t, bytes.Contains(content, []byte(secret)), "the password is in %s", name)
		}
		return err
	})
	require.NoError(t, err)
}
