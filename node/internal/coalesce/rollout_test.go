package coalesce_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/coalesce"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

const (
	alice = "alice:secret"
	bob   = "bob:secret"
	// roundTrip is that between a peer and the registry.
	roundTrip = 40 * time.Millisecond
)

func withoutCoalescing(o *nodetest.Options) { o.Capabilities &^= capability.Coalescing }

func atTheDefaultSize(o *nodetest.Options) { o.CoalesceFrom = coalesce.MinPeers }

// start returns the repository's coordinators first, so the first peer is the one that keeps the batches.
func start(c *nodetest.Cluster, peers int, adjust ...func(*nodetest.Options)) []*nodetest.Peer {
	c.UpstreamHost.SetLink(memnet.Link{Latency: roundTrip / 2})
	atAnySize := func(o *nodetest.Options) { o.CoalesceFrom = 1 }
	added := c.AddPeers(peers, slices.Insert(adjust, 0, atAnySize)...)
	live := added[0].Mesh.View().Live
	order := slices.Concat(coalesce.Coordinators(nodetest.Repo, live), live)
	slices.SortFunc(added, func(a, b *nodetest.Peer) int { return slices.Index(order, a.Name) - slices.Index(order, b.Name) })
	return added
}

// staggered calls work for each peer, 1 ms after the one before, and waits for all.
func staggered(peers []*nodetest.Peer, work func(i int, p *nodetest.Peer)) {
	var working sync.WaitGroup
	for i, p := range peers {
		working.Go(func() { work(i, p) })
		time.Sleep(time.Millisecond)
	}
	working.Wait()
}

// resolves checks the digest that a runtime is told, and returns how long that took.
func resolves(t *testing.T, p *nodetest.Peer, credential string, want *testregistry.Image) time.Duration {
	t.Helper()
	began := time.Now()
	got, err := p.Client(nodetest.Path, credential).Resolve(t.Context(), "v1")
	assert.NoError(t, err, p.Name)
	assert.Equal(t, want.Digest, got, p.Name)
	return time.Since(began)
}

// cached pushes an image as v1, and has the mesh store it.
func cached(c *nodetest.Cluster, seed int, credential string) *testregistry.Image {
	image := c.Push("v1", nodetest.NewImage(seed))
	c.Peers[0].Prefetch("v1", credential)
	c.Upstream.ResetCounts()
	return image
}

func TestARolloutSendsFewRequestsUpstream(t *testing.T) {
	const peers = 12
	for _, test := range []struct {
		name, credential string
		byDigest         bool
		adjust           []func(*nodetest.Options)
		minHeads         int
		maxHeads         int
	}{
		{name: "anonymous", minHeads: 1, maxHeads: 3},
		{name: "by digest", byDigest: true, minHeads: 1, maxHeads: 3},
		{name: "pull secret", credential: alice, minHeads: 1, maxHeads: 4},
		{name: "in a small mesh", adjust: []func(*nodetest.Options){atTheDefaultSize}, minHeads: peers, maxHeads: peers},
		{name: "without the capability", adjust: []func(*nodetest.Options){withoutCoalescing}, minHeads: peers, maxHeads: peers},
	} {
		t.Run(test.name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				image := c.Push("v1", nodetest.NewImage(1))
				if test.credential != "" {
					c.Upstream.Restrict(nodetest.Path, test.credential)
				}
				reference := "v1"
				if test.byDigest {
					reference = image.Digest.String()
				}
				staggered(start(c, peers, test.adjust...), func(_ int, p *nodetest.Peer) {
					got, err := p.Pull(reference, test.credential)
					assert.NoError(t, err)
					assert.Equal(t, image.Digest, got)
				})
				time.Sleep(time.Second)
				counts := c.Upstream.Counts()
				t.Logf("%d requests, %d tokens, %d HEADs of manifests", counts.Requests, counts.Tokens, counts.ManifestHeads)
				assert.GreaterOrEqual(t, counts.ManifestHeads, test.minHeads)
				assert.LessOrEqual(t, counts.ManifestHeads, test.maxHeads)
				// Each item's download may need a token, and so may each leader's request for a private image's visibility.
				assert.LessOrEqual(t, counts.Tokens, 2*test.maxHeads+len(image.Blobs)+len(image.Manifests))

				c.Upstream.Fail(testregistry.Down)
				_, err := c.Peers[peers-1].Pull(reference, test.credential)
				assert.NoError(t, err, "a shared answer is recorded like any other")
			})
		})
	}
}

func TestAnAnswerIsNeverOlderThanItsCallersRequest(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := start(c, 5)
		cached(c, 1, "")
		// The tag moves every 7 ms, so that it does so in every phase of a request.
		var mu sync.Mutex
		versions := map[string]int{}
		var callers sync.WaitGroup
		for version := range 40 {
			image := nodetest.NewImage(100 + version)
			mu.Lock()
			versions[image.Digest.String()] = version
			mu.Unlock()
			c.Push("v1", image)
			callers.Go(func() {
				p := peers[version%len(peers)]
				request := registries.Request{Repo: nodetest.Repository(), Credentials: registries.AnonymousOnly()}
				got, result := p.Registries.ResolveShared(t.Context(), p.Coalescer, request, "v1")
				assert.NoError(t, result.Err)
				mu.Lock()
				defer mu.Unlock()
				assert.GreaterOrEqual(t, versions[got.Digest.String()], version)
			})
			time.Sleep(7 * time.Millisecond)
		}
		callers.Wait()
		assert.Less(t, c.Upstream.Counts().ManifestHeads, 10)
	})
}

func TestOnlyTheAcceptedCredentialSharesItsAnswerAndOnlyUntilItIsRevoked(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := start(c, 3)
		c.Upstream.Restrict(nodetest.Path, alice)
		image := cached(c, 1, alice)
		refused := func(p *nodetest.Peer, credential string) {
			_, err := p.Client(nodetest.Path, credential).Resolve(t.Context(), "v1")
			assert.NotZero(t, testregistry.StatusOf(err), "%q on %s", credential, p.Name)
		}
		staggered(slices.Repeat(peers, 3), func(i int, p *nodetest.Peer) {
			if credential := []string{alice, alice, bob, ""}[i%4]; credential == alice {
				resolves(t, p, alice, image)
			} else {
				refused(p, credential)
			}
		})

		c.Upstream.ResetCounts()
		staggered(peers, func(_ int, p *nodetest.Peer) { resolves(t, p, alice, image) })
		assert.Equal(t, 2, c.Upstream.Counts().ManifestHeads)
		assert.Equal(t, 1, c.Upstream.Counts().Tokens, "a leader with waiters does not rely on its cached token")

		c.Upstream.Restrict(nodetest.Path, bob)
		staggered(peers, func(_ int, p *nodetest.Peer) { refused(p, alice) })
	})
}

func TestIdentitiesOfOneNameShareOnlyIfTheirSecretsAreEqual(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peer := start(c, 1)[0]
		c.Push("v1", nodetest.NewImage(1))
		c.Upstream.Restrict(nodetest.Path, "node:right")
		var clients []*registries.Client
		for _, password := range []string{"right", "right", "right", "right", "wrong"} {
			config := filepath.Join(t.TempDir(), "config.json")
			text := fmt.Sprintf(`{"auths": {%q: {"username": "node", "password": %q}}}`, nodetest.Registry, password)
			require.NoError(t, os.WriteFile(config, []byte(text), 0o600))
			clients = append(clients, c.NewRegistries(config))
		}
		results := make([]registries.Result, len(clients))
		staggered(slices.Repeat([]*nodetest.Peer{peer}, len(clients)), func(i int, p *nodetest.Peer) {
			repo := nodetest.Repository()
			request := registries.Request{Repo: repo, Credentials: clients[i].Credentials(repo, oci.Credential{})[:1]}
			_, results[i] = clients[i].ResolveShared(t.Context(), p.Coalescer, request, "v1")
		})
		assert.True(t, results[3].Shared)
		assert.NoError(t, results[3].Err)
		assert.Equal(t, registries.Rejected, registries.KindOf(results[4].Err))
	})
}

func TestALonePullWaitsForOneMoreRoundTripInTheMesh(t *testing.T) {
	took := func(adjust ...func(*nodetest.Options)) (d time.Duration) {
		nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
			peers := start(c, 3, adjust...)
			image := cached(c, 1, "")
			resolves(t, peers[1], "", image)
			resolves(t, peers[2], "", image)
			d = resolves(t, peers[1], "", image)
		})
		return d
	}
	assert.InDelta(t, took(withoutCoalescing), took(), float64(1500*time.Microsecond))
}

func TestALeaderThatFailsDelaysTheOthersBrieflyAndFailsNone(t *testing.T) {
	for name, breakLeader := range map[string]func(*nodetest.Cluster, *nodetest.Peer){
		"no route upstream": func(c *nodetest.Cluster, p *nodetest.Peer) {
			c.Network.Partition([]*memnet.Host{p.Host}, []*memnet.Host{c.UpstreamHost})
		},
		"cut off after joining": func(c *nodetest.Cluster, p *nodetest.Peer) {
			time.AfterFunc(roundTrip, func() { c.Network.Isolate(p.Host) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				peers := start(c, 5)
				cached(c, 1, "")
				moved := c.Push("v1", nodetest.NewImage(2))
				const leader = 1 // of the second batch
				breakLeader(c, peers[leader])
				staggered(peers, func(i int, p *nodetest.Peer) {
					request := registries.Request{Repo: nodetest.Repository(), Credentials: registries.AnonymousOnly()}
					began := time.Now()
					got, result := p.Registries.ResolveShared(t.Context(), p.Coalescer, request, "v1")
					if i != leader {
						assert.NoError(t, result.Err)
						assert.Equal(t, moved.Digest, got.Digest)
						assert.Less(t, time.Since(began), coalesce.HedgeDelay+8*roundTrip)
					}
				})
			})
		})
	}
}

func TestACoordinatorThatHangsDelaysOnePull(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := start(c, 3)
		c.Push("v1", nodetest.NewImage(1))
		c.Network.Partition([]*memnet.Host{peers[0].Host}, []*memnet.Host{peers[1].Host})
		took := func() time.Duration {
			began := time.Now()
			request := registries.Request{Repo: nodetest.Repository(), Credentials: registries.AnonymousOnly()}
			_, result := peers[1].Registries.ResolveShared(t.Context(), peers[1].Coalescer, request, "v1")
			require.NoError(t, result.Err)
			return time.Since(began)
		}
		assert.Less(t, took(), coalesce.HedgeDelay+8*roundTrip)
		time.Sleep(2 * time.Second)
		assert.Less(t, took(), 2*roundTrip)
	})
}

func TestARolloutInAnOutageWaitsNoLongerThanALonePull(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := start(c, 4)
		image := cached(c, 1, "")
		rollOut := func(limit time.Duration) {
			staggered(peers, func(_ int, p *nodetest.Peer) { assert.Less(t, resolves(t, p, "", image), limit) })
		}
		c.Upstream.Fail(testregistry.Hang)
		rollOut(2050 * time.Millisecond)
		rollOut(250 * time.Millisecond)

		c.Upstream.Fail(testregistry.Healthy)
		time.Sleep(time.Second)
		c.Upstream.Fail(http.StatusTooManyRequests)
		rollOut(8 * roundTrip)
		c.Upstream.ResetCounts()
		rollOut(roundTrip)
		assert.Zero(t, c.Upstream.Counts().Requests, "every peer honours the pause")
	})
}

func TestASharedAnswerThatComesLateStillBeatsTheCallersOwnRequest(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		const slow = 1500 * time.Millisecond
		want := upstream.Resolved{Digest: nodetest.NewImage(1).Digest, Size: 1}
		question := coalesce.Question{Repo: nodetest.Repository(), Reference: "v1", CredentialHash: func() string { return "" }, Hashed: true}
		staggered(start(c, 4), func(_ int, p *nodetest.Peer) {
			began := time.Now()
			got, _, err := p.Coalescer.Resolve(t.Context(), question, func(ctx context.Context, _ bool) (upstream.Resolved, error) {
				if !loop.Sleep(ctx, slow) {
					return upstream.Resolved{}, ctx.Err()
				}
				return want, nil
			})
			assert.NoError(t, err)
			assert.Equal(t, want, got)
			assert.Less(t, time.Since(began), slow+220*time.Millisecond)
		})
	})
}
