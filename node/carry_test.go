package node_test

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// courier stands between two meshes, as two controllers do.
type courier struct {
	from            *peer
	lent, granted   []api.Login
	crossed, budget int64
}

var errLinkDown = errors.New("the link is down")

func (k *courier) carry(to *peer, name string, image *testregistry.Image) error {
	ctx, full := to.t.Context(), to.fullName(name)+"@"+image.Digest.String()
	root, err := k.from.api.Describe(ctx, full)
	if err != nil {
		return err
	}
	return to.api.Adopt(ctx, api.Adoption{Image: full, Root: root, Logins: k.granted}, func(part api.Part, w io.Writer) error {
		content, err := k.from.api.OpenPart(ctx, api.PartRequest{Image: full, Part: part, Logins: k.lent})
		if err != nil {
			return err
		}
		defer content.Close()
		length := part.Length
		if k.budget > 0 {
			length = min(length, k.budget-k.crossed)
		}
		n, err := io.CopyN(w, content, length)
		if k.crossed += n; err == nil && length < part.Length {
			return errLinkDown
		}
		return err
	})
}

func credentialOf(login string) []api.Login {
	user, password, _ := strings.Cut(login, ":")
	return []api.Login{{Username: user, Password: password}}
}

func TestAnImageIsCarriedOnceAndResumed(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		hub := newCluster(t, 1)
		member := hub.anotherMesh(2, replicas(1))
		first := hub.push("v1", spec{Seed: 1, Layers: []int64{4 * mib, 0}, Nested: true})
		second := hub.push("team/other:v2", spec{Seed: 2, Layers: []int64{10 * kib}, Shared: []testregistry.Blob{first.Largest}})
		hub.peers[0].pull("v1", first)
		hub.peers[0].pull("team/other:v2", second)
		hub.up.Close()

		k := &courier{from: hub.peers[0], budget: 3 * mib}
		require.ErrorIs(t, k.carry(member.peers[0], "v1", first), errLinkDown)
		assert.Empty(t, member.listed(first).Name, "half an image was published")
		k.budget = 0
		require.NoError(t, k.carry(member.peers[0], "v1", first))
		assert.Less(t, k.crossed, int64(4*mib+256*kib))

		k.crossed = 0
		require.NoError(t, k.carry(member.peers[1], "v1", first))
		assert.Zero(t, k.crossed)
		require.NoError(t, k.carry(member.peers[1], "team/other:v2", second))
		assert.Less(t, k.crossed, int64(20*kib), "a layer that another peer has crossed again")
		member.peers[1].pull("v1", first)
		member.peers[0].pull("team/other:v2", second)

		small := hub.anotherMesh(1, maxSize(2*mib))
		refusal, refused := errors.AsType[*api.Error](k.carry(small.peers[0], "v1", first))
		require.True(t, refused)
		assert.Equal(t, http.StatusInsufficientStorage, refusal.Status)
	})
}

func TestACarriedImageStaysPrivateAndGetsTheMembersPlatform(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		platform := func(name string) func(*node.Config) { return func(cfg *node.Config) { cfg.Platforms = []string{name} } }
		hub := newCluster(t, 1, platform("linux/amd64"))
		member := hub.anotherMesh(1, platform("linux/arm64")).peers[0]
		image := hub.push("v1", spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/s390x", "linux/arm64"}})
		hub.up.Restrict("team/app", alice)
		hub.peers[0].pullAs(alice, "v1", image)

		const local = "member:its-own"
		k := &courier{from: hub.peers[0], granted: credentialOf(local)}
		require.Error(t, k.carry(member, "v1", image), "the hub has no login for the other platform")
		k.lent = credentialOf(alice)
		require.NoError(t, k.carry(member, "v1", image))
		assert.Zero(t, hub.up.Counts().Gets[image.Manifests[1].Digest], "a platform that nobody runs was fetched")

		pull := func(login string) error {
			client := member.client("team/app", login)
			client.Platform = "linux/arm64"
			_, err := client.Pull(t.Context(), "v1")
			return err
		}
		hub.up.Fail(testregistry.Down)
		require.NoError(t, pull(local))
		require.Error(t, pull(""))
		require.Error(t, pull(alice), "the hub's login was granted on the member")

		hub.up.Fail(testregistry.Healthy)
		require.Error(t, pull(local))
		hub.up.Fail(testregistry.Down)
		require.NoError(t, k.carry(member, "v1", image))
		require.Error(t, pull(local), "a login that the registry refused got its grant back")
	})
}

func TestOnlyAnImagesOwnPartsAreGiven(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, func(cfg *node.Config) { cfg.Platforms = []string{"linux/amd64", "linux/arm64"} })
		image, other := c.push("v1", spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/arm64"}}), c.push("v2", spec{Seed: 2})
		c.peers[0].pull("v1", image)
		c.peers[0].pull("v2", other)
		c.awaitCopies(image, 1)
		open := func(top, blob testregistry.Blob, offset int64) error {
			part := api.Part{Digest: blob.Digest.String(), Offset: offset, Length: blob.Size - offset}
			content, err := c.peers[0].api.OpenPart(t.Context(), api.PartRequest{Image: c.fullName("v1") + "@" + top.Digest.String(), Part: part})
			if err == nil {
				defer content.Close()
				rest, err := io.ReadAll(content)
				require.NoError(t, err)
				require.Equal(t, blob.Bytes()[offset:], rest)
			}
			return err
		}
		arm := image.Blobs[len(image.Blobs)-1]
		require.NoError(t, open(image.Top(), arm, 3))
		require.ErrorContains(t, open(image.Top(), other.Largest, 0), "no part of")
		require.ErrorContains(t, open(image.Manifests[0], arm, 0), "no part of")
		require.ErrorContains(t, open(image.Top(), arm, -1), "bytes")
		_, err := c.peers[0].api.Describe(t.Context(), c.fullName("v1"))
		require.ErrorContains(t, err, "no digest")
	})
}

func TestACarriedDigestAnswersATagOnlyWhenUpstreamDoesNot(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		hub := newCluster(t, 1)
		member := hub.anotherMesh(1, func(cfg *node.Config) { cfg.TagTTL = time.Hour }).peers[0]
		older := hub.push("v1", spec{Seed: 1})
		hub.peers[0].pull("v1", older)
		newer := hub.push("v1", spec{Seed: 2})
		member.pull("v1", newer)
		require.NoError(t, (&courier{from: hub.peers[0]}).carry(member, "v1", older))
		hub.up.Fail(testregistry.Down)
		member.pull("v1", older)
		hub.up.Fail(testregistry.Healthy)
		member.pull("v1", newer)
	})
}
