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

// transfer exports images from one mesh and imports them into another, as two controllers do.
type transfer struct {
	from *peer
	// callers are the credentials for the exporting peer, and granted those that the importing peer accepts.
	callers, granted []api.Login
	// crossed counts the bytes sent. The link fails after budget bytes, unless that is 0.
	crossed, budget int64
}

var errLinkDown = errors.New("the link is down")

func (tr *transfer) send(to *peer, name string, image *testregistry.Image) error {
	ctx, full := to.t.Context(), to.fullName(name)+"@"+image.Digest.String()
	root, err := tr.from.api.Describe(ctx, full)
	if err != nil {
		return err
	}
	return to.api.Adopt(ctx, api.Adoption{Image: full, Root: root, Logins: tr.granted}, func(part api.Part, w io.Writer) error {
		content, err := tr.from.api.OpenPart(ctx, api.PartRequest{Image: full, Part: part, Logins: tr.callers})
		if err != nil {
			return err
		}
		defer content.Close()
		length := part.Length
		if tr.budget > 0 {
			length = min(length, tr.budget-tr.crossed)
		}
		n, err := io.CopyN(w, content, length)
		tr.crossed += n
		if err == nil && length < part.Length {
			return errLinkDown
		}
		return err
	})
}

func credentialsOf(credential string) []api.Login {
	user, password, _ := strings.Cut(credential, ":")
	return []api.Login{{Username: user, Password: password}}
}

func TestAnImageIsTransferredOnceAndResumed(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		hub := newCluster(t, 1)
		member := hub.anotherMesh(2, replicas(1))
		first := hub.push("v1", spec{Seed: 1, Layers: []int64{4 * mib, 0}, Nested: true})
		second := hub.push("team/other:v2", spec{Seed: 2, Layers: []int64{10 * kib}, Shared: []testregistry.Blob{first.Largest}})
		hub.peers[0].pull("v1", first)
		hub.peers[0].pull("team/other:v2", second)
		hub.up.Close()

		tr := &transfer{from: hub.peers[0], budget: 3 * mib}
		require.ErrorIs(t, tr.send(member.peers[0], "v1", first), errLinkDown)
		assert.Empty(t, member.listed(first).Name, "half an image was published")
		tr.budget = 0
		require.NoError(t, tr.send(member.peers[0], "v1", first))
		assert.Less(t, tr.crossed, int64(4*mib+256*kib))

		tr.crossed = 0
		require.NoError(t, tr.send(member.peers[1], "v1", first))
		assert.Zero(t, tr.crossed)
		require.NoError(t, tr.send(member.peers[1], "team/other:v2", second))
		assert.Less(t, tr.crossed, int64(20*kib), "a layer that another peer has crossed again")
		member.peers[1].pull("v1", first)
		member.peers[0].pull("team/other:v2", second)

		small := hub.anotherMesh(1, maxSize(2*mib))
		refusal, refused := errors.AsType[*api.Error](tr.send(small.peers[0], "v1", first))
		require.True(t, refused)
		assert.Equal(t, http.StatusInsufficientStorage, refusal.Status)
	})
}

func TestATransferredImageStaysPrivateAndGetsTheMembersPlatform(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		platform := func(name string) func(*node.Config) { return func(cfg *node.Config) { cfg.Platforms = []string{name} } }
		hub := newCluster(t, 1, platform("linux/amd64"))
		member := hub.anotherMesh(1, platform("linux/arm64")).peers[0]
		image := hub.push("v1", spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/s390x", "linux/arm64"}})
		hub.up.Restrict("team/app", alice)
		hub.peers[0].pullAs(alice, "v1", image)

		const local = "member:its-own"
		tr := &transfer{from: hub.peers[0], granted: credentialsOf(local)}
		require.Error(t, tr.send(member, "v1", image), "the hub has no credential for the other platform")
		tr.callers = credentialsOf(alice)
		require.NoError(t, tr.send(member, "v1", image))
		assert.Zero(t, hub.up.Counts().Gets[image.Manifests[1].Digest], "a platform that nobody runs was fetched")

		pull := func(credential string) error {
			client := member.client("team/app", credential)
			client.Platform = "linux/arm64"
			_, err := client.Pull(t.Context(), "v1")
			return err
		}
		hub.up.Fail(testregistry.Down)
		require.NoError(t, pull(local))
		require.Error(t, pull(""))
		require.Error(t, pull(alice), "the hub's credential was granted on the member")

		hub.up.Fail(testregistry.Healthy)
		require.Error(t, pull(local))
		hub.up.Fail(testregistry.Down)
		require.NoError(t, tr.send(member, "v1", image))
		require.Error(t, pull(local), "a credential that the registry refused got its grant back")
	})
}

func TestOnlyAnImagesOwnPartsAreExported(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, func(cfg *node.Config) { cfg.Platforms = []string{"linux/amd64", "linux/arm64"} })
		image, other := c.push("v1", spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/arm64"}}), c.push("v2", spec{Seed: 2})
		c.peers[0].pull("v1", image)
		c.peers[0].pull("v2", other)
		c.awaitReplicas(image, 1)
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

func TestATransferredDigestAnswersATagOnlyWhenUpstreamDoesNot(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		hub := newCluster(t, 1)
		member := hub.anotherMesh(1, func(cfg *node.Config) { cfg.TagTTL = time.Hour }).peers[0]
		older := hub.push("v1", spec{Seed: 1})
		hub.peers[0].pull("v1", older)
		newer := hub.push("v1", spec{Seed: 2})
		member.pull("v1", newer)
		require.NoError(t, (&transfer{from: hub.peers[0]}).send(member, "v1", older))
		hub.up.Fail(testregistry.Down)
		member.pull("v1", older)
		hub.up.Fail(testregistry.Healthy)
		member.pull("v1", newer)
	})
}
