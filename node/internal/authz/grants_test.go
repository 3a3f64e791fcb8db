package authz_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

const (
	alice = "alice:secret"
	bob   = "bob:secret"
)

// private is one peer's view of a private image with the tag v1.
type private struct {
	t     *testing.T
	peer  *nodetest.Peer
	image *record.Image
}

func newPrivate(t *testing.T, c *nodetest.Cluster) private {
	t.Helper()
	p := private{t: t, peer: c.Add(), image: &record.Image{Root: nodetest.Root(nodetest.NewImage(1))}}
	p.peer.Ingester.Publish(t.Context(), nodetest.Tagged("v1"), p.image, false)
	return p
}

func (p private) credentials(caller string) []registries.Credential {
	return p.peer.Registries.Credentials(nodetest.Repository(), nodetest.Credential(caller))
}

func (p private) accept(caller string) {
	p.peer.Authorizer.RecordAcceptance(p.t.Context(), nodetest.Tagged("v1"), p.image, p.credentials(caller)[0])
}

func (p private) fail(caller, tag string, status int) {
	result := registries.Failed(p.credentials(caller), oci.Errorf(status, "UNKNOWN", "failed"))
	p.peer.Authorizer.RecordFailures(p.t.Context(), nodetest.Tagged(tag), result)
}

func (p private) readsInOutage(caller string) bool {
	return p.peer.Authorizer.MayRead(nodetest.Repository(), p.image, registries.InOutage(p.credentials(caller)))
}

func TestAGrantIsForOneCredentialAndLastsUntilUpstreamRejectsThat(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := newPrivate(t, c)
		p.accept(alice)
		p.fail(alice, "v1", http.StatusServiceUnavailable)
		assert.True(t, p.readsInOutage(alice))
		assert.False(t, p.readsInOutage("alice:guess"))
		assert.False(t, p.readsInOutage(""))

		p.fail(alice, "v1", http.StatusUnauthorized)
		assert.False(t, p.readsInOutage(alice))
		p.accept(alice)
		assert.True(t, p.readsInOutage(alice))
	})
}

func TestA404RevokesAGrantOnlyOnceAnotherCredentialGetsThatName(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := newPrivate(t, c)
		p.accept(alice)
		p.fail(alice, "never-existed", http.StatusNotFound)
		assert.Empty(t, p.peer.Records.Grants(nodetest.Repo).All[0].NotFound)
		p.fail(alice, "v1", http.StatusNotFound)
		assert.True(t, p.readsInOutage(alice), "the image may have been deleted")

		p.accept(bob)
		assert.False(t, p.readsInOutage(alice), "it was hidden from her")
		assert.True(t, p.readsInOutage(bob))
	})
}

func TestAHubCannotGrantACredentialThatUpstreamHasRejected(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := newPrivate(t, c)
		p.accept(alice)
		p.fail(alice, "v1", http.StatusForbidden)
		named := []oci.Credential{nodetest.Credential(alice), nodetest.Credential(bob), {}}
		p.peer.Authorizer.GrantImported(t.Context(), nodetest.Repository(), named)
		assert.False(t, p.readsInOutage(alice))
		assert.True(t, p.readsInOutage(bob))
		assert.False(t, p.readsInOutage(""))
	})
}

func TestAnImageBecomesPublicOnlyWhenUpstreamServesItAnonymously(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := newPrivate(t, c)
		image := c.Push("v1", nodetest.NewImage(1))
		probe := func(fault testregistry.Fault) record.Visibility {
			c.Upstream.Fail(fault)
			p.peer.Authorizer.ProbeVisibility(t.Context(), nodetest.Repository(), p.image)
			return p.peer.State(image).Image.Visibility
		}
		assert.Equal(t, record.Unknown, probe(testregistry.Down))
		assert.Equal(t, record.Private, probe(http.StatusUnauthorized))
		assert.Equal(t, record.Public, probe(testregistry.Healthy))
	})
}

func TestWithoutUpstreamsWordARunningImageIsPublicOnlyIfNothingSuggestsACredential(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := newPrivate(t, c)
		public := func(fault testregistry.Fault, caller string, noPullSecrets bool) bool {
			c.Upstream.Fail(fault)
			credential := nodetest.Credential(caller)
			return p.peer.Authorizer.AuthorizeRunning(t.Context(), nodetest.Repository(), p.image, credential, noPullSecrets)
		}
		assert.True(t, public(testregistry.Down, "", true))
		assert.True(t, public(http.StatusNotFound, "", true))
		assert.False(t, public(http.StatusUnauthorized, "", true))
		assert.False(t, public(testregistry.Down, "", false))
		assert.False(t, public(testregistry.Down, alice, true))
		assert.False(t, p.readsInOutage(alice), "nor does running it earn a grant")
		p.accept(alice)
		assert.False(t, public(testregistry.Down, "", true))
	})
}
