package node_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

type spec = testregistry.Spec

// openBlob starts to read a blob, and returns once its first byte has come.
func (p *peer) openBlob(blob testregistry.Blob) (finish func() error) {
	p.t.Helper()
	return p.openBlobAs("", blob)
}

func (p *peer) openBlobAs(credential string, blob testregistry.Blob) (finish func() error) {
	p.t.Helper()
	client := p.client("team/app", credential)
	top, err := client.Resolve(p.t.Context(), "v1")
	require.NoError(p.t, err)
	_, err = client.Manifest(p.t.Context(), top)
	require.NoError(p.t, err)
	response, err := client.Open(p.t.Context(), http.MethodGet, "blobs/"+blob.Digest.String(), nil)
	require.NoError(p.t, err)
	require.Equal(p.t, blob.Size, response.ContentLength)
	verifier := blob.Digest.Verifier()
	_, err = io.CopyN(verifier, response.Body, 1)
	require.NoError(p.t, err)
	return func() error {
		defer response.Body.Close()
		if _, err := io.Copy(verifier, response.Body); err != nil {
			return err
		}
		assert.True(p.t, verifier.Verified(), "a response ended cleanly with wrong bytes")
		return nil
	}
}

func TestARolloutCostsUpstreamOneCopy(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 8)
		image := c.push("v1", spec{Seed: 1, Layers: []int64{4 * mib, mib, 10}})
		pullTogether(c.peers, "v1", image)()
		counts := c.up.Counts()
		assert.Equal(t, image.Size, counts.BlobBytes)
		assert.Equal(t, len(image.Manifests), counts.ManifestGets)
	})
}

func TestBytesFlowDownTheTreeBeforeTheBlobIsComplete(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 5)
		image := c.push("v1", spec{Seed: 2, Layers: []int64{2 * mib}, NoIndex: true})
		gate := c.up.Hold(image.Largest.Digest, 1000)
		var finishes []func() error
		for _, p := range c.peers {
			finishes = append(finishes, p.openBlob(image.Largest))
		}
		gate.Release()
		for _, finish := range finishes {
			require.NoError(t, finish())
		}
		assert.Equal(t, 1, c.up.Counts().Gets[image.Largest.Digest])
	})
}

func TestLosingAnyPeerInMidBlobFailsNoOtherPull(t *testing.T) {
	for _, role := range []string{"lease holder", "parent", "coordinator"} {
		t.Run(role, func(t *testing.T) {
			inBubble(t, func(t *testing.T) {
				c := newCluster(t, 4, replicas(1))
				image := c.push("v1", spec{Seed: 3, Layers: []int64{4 * mib}, NoIndex: true})
				order := rank.Order(image.Largest.Digest.String(), []string{"n0", "n1", "n2", "n3"})
				chain := []string{order[1], order[2], order[0], order[3]}
				victim := map[string]string{"lease holder": chain[0], "parent": chain[1], "coordinator": order[0]}[role]
				gate := c.up.Hold(image.Largest.Digest, 2*mib)
				finishes := map[string]func() error{}
				for _, name := range chain {
					finishes[name] = c.named(name).openBlob(image.Largest)
				}
				c.await("half has reached the end of the chain", func() bool {
					return c.named(chain[3]).metric(`kuik_fetched_bytes_total{source="peer"}`) >= 2*mib
				})
				c.named(victim).crash()
				gate.Release()
				for name, finish := range finishes {
					if err := finish(); name != victim {
						require.NoError(t, err, name)
					}
				}
				// Only losing the coordinator's memory may cost a second download, and that resumes where the first stopped.
				limit := map[string]int64{"parent": 4 * mib, "lease holder": 6 * mib, "coordinator": 6 * mib}[role]
				assert.LessOrEqual(t, c.up.Counts().BlobBytes, limit+kib)
			})
		})
	}
}

func TestATagResolvesEverywhereWithUpstreamDeadAlsoAfterARestart(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 7)
		image := c.push("blobs/manifests/app:v1", spec{Seed: 4})
		c.peers[6].pull("blobs/manifests/app:v1", image)
		c.awaitReplicas(image, 3)
		c.up.Close()
		pullTogether(c.peers[:3], "blobs/manifests/app:v1", image)()

		c.stopAll()
		for _, p := range c.peers {
			p.cfg.Join = nil // they must remember each other
			p.start()
		}
		c.awaitFormed()
		pullTogether(c.peers, "blobs/manifests/app:v1", image)()
	})
}

func TestAHalfFetchedBlobResumesAfterARestart(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		p, image := c.peers[0], c.push("v1", spec{Seed: 5, Layers: []int64{4 * mib}, NoIndex: true})
		gate := c.up.Hold(image.Largest.Digest, 3*mib)
		finish := p.openBlob(image.Largest)
		c.await("three quarters", func() bool { return p.metric(`kuik_fetched_bytes_total{source="upstream"}`) >= 3*mib })
		p.stop()
		require.Error(t, finish())
		gate.Release()
		p.start()
		p.pull("v1", image)
		assert.Less(t, p.metric(`kuik_fetched_bytes_total{source="upstream"}`), float64(mib+2*128*kib))
	})
}

func TestContentIsServedAsUpstreamGaveIt(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, replicas(2))
		images := map[string]*testregistry.Image{}
		for name, s := range map[string]spec{
			"plain": {NoIndex: true}, "nested": {Nested: true}, "attested": {Attestation: true},
			"sha512": {Algorithm: digest.SHA512}, "empty": {Layers: []int64{0, 1, 128 * kib, 128*kib + 1}},
		} {
			s.Seed = len(images) + 10
			images[name] = c.push(name, s)
			c.peers[0].pull(name, images[name])
			c.awaitReplicas(images[name], 2)
		}
		c.up.Close()
		c.peers[0].stop()
		for name, image := range images {
			c.peers[1].pull(name, image)
			c.peers[1].pull(image.Digest.String(), image)
			response, err := c.peers[1].client("team/app", "").Open(t.Context(), http.MethodGet, "manifests/"+name, nil)
			require.NoError(t, err)
			body, err := io.ReadAll(response.Body)
			require.NoError(t, err)
			require.NoError(t, response.Body.Close())
			assert.Equal(t, image.Top().Bytes(), body)
			assert.Equal(t, image.Top().MediaType, response.Header.Get("Content-Type"))
			assert.Error(t, c.peers[1].client("team/app", "").Blob(t.Context(), image.Digest), "a manifest was served as a blob")
		}
		mirror := c.peers[1].mirrorClient("team/app")
		got, err := mirror.Pull(t.Context(), "plain")
		require.NoError(t, err)
		assert.Equal(t, images["plain"].Digest, got)
	})
}

func TestRangesOfBlobsCachedOrNot(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		blob := c.push("v1", spec{Seed: 20, Layers: []int64{20 * mib}}).Largest
		for _, byteRange := range [][2]int64{{19 * mib, 19*mib + 99}, {5, 200 * kib}, {20*mib - 1, 20*mib - 1}} {
			header := http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", byteRange[0], byteRange[1])}}
			response, err := c.peers[0].client("team/app", "").Open(t.Context(), http.MethodGet, "blobs/"+blob.Digest.String(), header)
			require.NoError(t, err)
			got, err := io.ReadAll(response.Body)
			require.NoError(t, err)
			require.NoError(t, response.Body.Close())
			want, _ := io.ReadAll(io.LimitReader(blob.Reader(byteRange[0]), byteRange[1]-byteRange[0]+1))
			assert.Equal(t, http.StatusPartialContent, response.StatusCode)
			assert.Equal(t, digest.FromBytes(want), digest.FromBytes(got))
		}
	})
}

func TestBadContentIsNeverStoredAndItsSourceIsNamed(t *testing.T) {
	for name, quirk := range map[string]testregistry.Quirk{
		"wrong bytes": testregistry.WrongBytes, "short body": testregistry.ShortBody,
		"wrong manifest": testregistry.WrongManifest, "oversized manifest": testregistry.OversizedManifest,
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T) {
				c := newCluster(t, 1)
				p, image := c.peers[0], c.push("v1", spec{Seed: 21, Layers: []int64{100 * kib}})
				c.up.SetQuirks(quirk)
				_, err := p.try("v1", "")
				require.Error(t, err)
				assert.False(t, p.stores(image.Largest.Digest))
				_, err = p.api.Fetch(t.Context(), api.FetchRequest{Image: c.fullName("v1")})
				require.ErrorContains(t, err, c.up.Address())
				c.up.SetQuirks(0)
				p.pull("v1", image)
			})
		})
	}
}

func TestAWrongBlobIsAbortedBeforeItsLastByte(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2)
		image := c.push("v1", spec{Seed: 22, Layers: []int64{mib}, NoIndex: true})
		c.up.SetQuirks(testregistry.WrongBytes)
		gate := c.up.Hold(image.Largest.Digest, 900*kib)
		first, second := c.peers[0].openBlob(image.Largest), c.peers[1].openBlob(image.Largest)
		gate.Release()
		require.ErrorIs(t, first(), io.ErrUnexpectedEOF)
		require.ErrorIs(t, second(), io.ErrUnexpectedEOF)
		for _, p := range c.peers {
			assert.False(t, p.stores(image.Largest.Digest))
		}
	})
}

func TestHostedRegistriesQuirks(t *testing.T) {
	c := newLoopbackCluster(t, 2)
	for i, quirks := range []testregistry.Quirk{
		testregistry.Basic, testregistry.AccessToken | testregistry.ExpiringTokens, testregistry.Redirect | testregistry.RedirectManifests,
		testregistry.NoManifestHead, testregistry.CutOnce | testregistry.NoRange,
		testregistry.Basic | testregistry.Redirect | testregistry.NoBlobHead | testregistry.NoDigestHeader,
	} {
		name := fmt.Sprintf("app%d:v1", i)
		image := c.push(name, spec{Seed: 30 + i})
		c.up.Restrict(fmt.Sprintf("app%d", i), "u:p:with@odd/chars")
		c.up.SetQuirks(quirks)
		for _, p := range c.peers {
			p.pullAs("u:p:with@odd/chars", name, image)
		}
	}
	assert.NotContains(t, c.peers[0].log.String(), testregistry.Signature)
}

func TestEachPullIsLoggedAndCountedByWhereItsBytesCameFrom(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, replicas(1))
		image := c.push("v1", spec{Seed: 40, NoIndex: true})
		total := image.Size + image.Top().Size
		for i, source := range []string{"upstream", "peer"} {
			p := c.peers[i]
			p.pull("v1", image)
			served := p.metric(`kuik_served_bytes_total{source="`+source+`"}`) + p.metric(`kuik_served_bytes_total{source="local"}`)
			assert.InDelta(t, total, served, 0)
			c.await("the pull's log line", func() bool { return strings.Contains(p.log.String(), "msg=pull image="+c.fullName("v1")) })
			assert.Positive(t, p.metric(`kuik_served_bytes_total{source="`+source+`"}`))
			assert.Regexp(t, source+"_bytes=[1-9]", p.log.String())
			c.awaitReplicas(image, i+1)
		}
	})
}

func TestAPublicLayerIsSharedBetweenRegistries(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 3, replicas(1))
		base := c.push("v1", spec{Seed: 41, Layers: []int64{mib}})
		c.peers[0].pull("v1", base)
		c.awaitReplicas(base, 1)
		derived := c.other.Push("derived", "v1",
			testregistry.NewImage(spec{Seed: 42, Layers: []int64{10}, Shared: []testregistry.Blob{base.Largest}}))
		client := c.peers[0].client("", "")
		client.Repository = c.other.Prefix() + "/derived"
		got, err := client.Pull(t.Context(), "v1")
		require.NoError(t, err)
		assert.Equal(t, derived.Digest, got)
		assert.Zero(t, c.other.Counts().Gets[base.Largest.Digest])
	})
}

func TestOnlyAllowedRegistriesAreServed(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, func(cfg *node.Config) { cfg.Upstream.Allowed = []string{"registry.example"} })
		c.push("v1", spec{Seed: 43})
		_, err := c.peers[0].try("v1", "")
		assert.Equal(t, http.StatusForbidden, testregistry.StatusOf(err))
		assert.Zero(t, c.up.Counts().Requests)
	})
}

func TestAnImagePastTheLimitsIsRefusedAndNotRecorded(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		p, image := c.peers[0], testregistry.NewImage(spec{Seed: 44, NoIndex: true})
		index := func(children ...testregistry.Blob) testregistry.Blob {
			var entries []string
			for _, child := range children {
				entries = append(entries, fmt.Sprintf(`{"mediaType":%q,"digest":%q,"size":%d}`, child.MediaType, child.Digest, child.Size))
			}
			return testregistry.NewBlob(v1.MediaTypeImageIndex, []byte(`{"schemaVersion":2,"manifests":[`+strings.Join(entries, ",")+`]}`))
		}
		deep := []testregistry.Blob{image.Top()}
		for range 9 {
			deep = append(deep, index(deep[len(deep)-1]))
		}
		var wide []testregistry.Blob
		for n := range 5 {
			wide = append(wide, index(slices.Repeat([]testregistry.Blob{image.Top()}, 4000+n)...))
		}
		for cause, manifests := range map[string][]testregistry.Blob{
			"more than 8 deep": deep,
			"more than 16384":  append(wide, image.Top(), index(wide...)),
		} {
			c.up.Push("team/app", "v1", testregistry.ImageOf(manifests, image.Blobs...))
			_, err := p.api.Fetch(t.Context(), api.FetchRequest{Image: c.fullName("v1")})
			require.ErrorContains(t, err, cause)
		}

		// A Content-Type that no record could hold gives way to the type that the manifest declares.
		mistyped := testregistry.NewBlob("application/\xff", image.Top().Bytes())
		c.up.Push("team/app", "v1", testregistry.ImageOf(append(slices.Clone(image.Manifests), mistyped), image.Blobs...))
		response, err := p.client("team/app", "").Open(t.Context(), http.MethodGet, "manifests/v1", nil)
		require.NoError(t, err)
		defer response.Body.Close()
		assert.Equal(t, image.Top().MediaType, response.Header.Get("Content-Type"))
	})
}

func TestAPeerThatInheritsTheLeaseWithAnExhaustedRateLimitFollowsTheNext(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 3, replicas(1))
		image := c.push("v1", spec{Seed: 45, Layers: []int64{2 * mib}, NoIndex: true})
		gate := c.up.Hold(image.Largest.Digest, mib)
		first := c.peers[0].openBlob(image.Largest)
		limited, last := c.peers[1].openBlobAs(alice, image.Largest), c.peers[2].openBlobAs(bob, image.Largest)
		c.up.FailFor(alice, http.StatusTooManyRequests)
		c.up.FailFor("", http.StatusTooManyRequests)
		c.peers[0].stop()
		gate.Release()
		require.Error(t, first())
		require.NoError(t, limited())
		require.NoError(t, last())
	})
}
