package node_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

func bothPlatforms(cfg *node.Config) { cfg.Platforms = []string{"linux/amd64", "linux/arm64"} }

func (c *cluster) zonesOf(holders []string) int {
	zones := map[string]bool{}
	for _, name := range holders {
		zones[c.named(name).cfg.Zone] = true
	}
	return len(zones)
}

func (c *cluster) outside(holders []string) *peer {
	running := c.running()
	return running[slices.IndexFunc(running, func(p *peer) bool { return !slices.Contains(holders, p.cfg.Name) })]
}

func TestSkippedLayersAndEveryPlatformAreReplicatedInThreeZones(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 6, bothPlatforms)
		image := c.push("v1", spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/arm64", "linux/s390x"}, Attestation: true})
		_, err := c.peers[0].client("team/app", "").Resolve(t.Context(), "v1") // a runtime that has every layer
		require.NoError(t, err)
		holders := c.awaitReplicas(image, 3)
		assert.Len(t, holders, 3)
		assert.Equal(t, 3, c.zonesOf(holders))
		assert.Less(t, c.up.Counts().BlobBytes, image.Size*3/4, "a platform that the cluster lacks was fetched")

		c.up.Close()
		c.peers[0].stop()
		arm := c.outside(holders).client("team/app", "")
		arm.Platform = "linux/arm64"
		_, err = arm.Pull(t.Context(), "v1")
		require.NoError(t, err)
	})
}

func TestWithFewerPeersThanReplicasAllHoldItAndThatIsHealthy(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2)
		image := c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		c.awaitReplicas(image, 2)
		assert.Equal(t, 3, c.listed(image).Wanted)
		c.peers[0].awaitHealthy()

		c.up.Close()
		c.add()
		c.awaitReplicas(image, 3)
	})
}

func TestFailedCompletionIsAProblemAndIsRetried(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		p, image := c.peers[0], c.push("v1", spec{Seed: 1})
		gate := c.up.Hold(image.Largest.Digest, 10)
		_, err := p.client("team/app", "").Resolve(t.Context(), "v1")
		require.NoError(t, err)
		<-gate.Reached()
		c.up.Fail(testregistry.Down)
		assert.Contains(t, p.awaitProblem("Incomplete").Message, c.up.Address())
		assert.Empty(t, c.listed(image).Holders)
		gate.Release()
		c.up.Fail(testregistry.Healthy)
		c.awaitReplicas(image, 1)
		p.awaitHealthy()
	})
}

func TestRepairWaitsForARebootButNotOnTheLastReplica(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 6)
		image := c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		holders := c.awaitReplicas(image, 3)
		c.up.Close()

		c.named(holders[0]).stop()
		survivor := c.named(holders[2])
		survivor.awaitProblem("UnderReplicated")
		assert.ElementsMatch(t, holders[1:], c.listed(image).Holders, "it did not wait")

		c.named(holders[1]).stop()
		c.awaitReplicas(image, 3)
		survivor.awaitHealthy()
	})
}

func TestReplicasAreRestoredAfterACrash(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 5, func(cfg *node.Config) { cfg.RepairDelay = 0 })
		image := c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		holders := c.awaitReplicas(image, 3)
		c.up.Close()
		c.named(holders[0]).crash()
		c.await("three live replicas", func() bool { return len(c.listed(image).Holders) >= 3 })
	})
}

func TestLosingEveryHolderIsReported(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, replicas(1))
		image := c.push("v1", spec{Seed: 1})
		c.peers[1].pull("v1", image)
		c.awaitReplicas(image, 1)
		c.peers[1].stop()
		assert.Equal(t, api.HealthFailing, c.peers[0].awaitProblem("ImageLost").Health)
		assert.Equal(t, c.fullName("v1"), c.listed(image).Name)
		assert.Empty(t, c.listed(image).Holders)
		c.peers[1].start()
		c.peers[0].awaitHealthy()
	})
}

func TestAJoiningPeerGetsOnlyItsShare(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 3, replicas(1), func(cfg *node.Config) { cfg.RepairDelay, cfg.Zone = 0, "a" })
		var images []*testregistry.Image
		for i := range 24 {
			name := fmt.Sprintf("app%d:v1", i)
			images = append(images, c.push(name, spec{Seed: i, Layers: []int64{100}, NoIndex: true}))
			c.peers[0].pull(name, images[i])
		}
		newcomer := c.add()
		names := []string{"n0", "n1", "n2", "n3"}
		for i, image := range images {
			place := rank.Order(fmt.Sprintf("%s/app%d", c.up.Address(), i), names)[0]
			c.await("each image reaches its place", func() bool { return slices.Contains(c.listed(image).Holders, place) })
			assert.Equal(t, place == "n3", newcomer.stores(image.Largest.Digest))
		}
	})
}

func TestPinsSetTheReplicasAndAreVersioned(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 5, replicas(1))
		image := c.push("v1", spec{Seed: 1})
		assert.EqualValues(t, 1, c.peers[1].pin("namespace/shop", api.Pin{Image: c.fullName("v1"), Copies: 2}).Version)
		c.peers[2].awaitProblem("PinnedImageMissing")
		result, err := c.peers[0].api.Fetch(t.Context(), api.FetchRequest{Image: c.fullName("v1")})
		require.NoError(t, err)
		assert.Equal(t, image.Digest.String(), result.Digest)
		assert.Len(t, c.awaitReplicas(image, 2), 2)

		platformManifest := c.up.Address() + "/team/app@" + image.Manifests[0].Digest.String()
		c.peers[3].pin("cli", api.Pin{Image: platformManifest, Copies: api.AllPeers})
		c.awaitReplicas(image, 5)
		row := c.listed(image)
		assert.Equal(t, []any{5, true, []string{"cli", "namespace/shop"}}, []any{row.Wanted, row.Pinned, row.PinnedBy})

		assert.EqualValues(t, 1, c.peers[4].pin("namespace/shop", api.Pin{Image: c.fullName("v1"), Copies: 2}).Version,
			"an unchanged set got a new version")
		assert.EqualValues(t, 2, c.peers[4].pin("cli").Version)
		c.await("the largest remaining pin", func() bool { return c.listed(image).Wanted == 2 })

		c.stopAll()
		c.peers[0].start()
		sets, err := c.peers[0].api.Pins(t.Context())
		require.NoError(t, err)
		assert.Equal(t, []api.PinSet{{Owner: "namespace/shop", Version: 1, Pins: []api.Pin{{Image: c.fullName("v1"), Copies: 2}}}}, sets.Sets)
	})
}

func TestDrainMovesReplicasElsewhere(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 3, replicas(1))
		image := c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		require.Equal(t, []string{"n0"}, c.awaitReplicas(image, 1))
		c.up.Close()
		c.await("the drain ends", func() bool {
			result, err := c.peers[0].api.Drain(t.Context(), api.DrainRequest{Draining: true})
			require.NoError(t, err)
			return result.Remaining == 0
		})
		c.peers[0].crash()
		pullTogether(c.running(), "v1", image)()
	})
}

func TestATombstoneKeepsAReturningPeerFromBringingAnImageBack(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 3)
		image, evict := c.push("v1", spec{Seed: 1}), api.EvictRequest{Image: c.fullName("v1")}
		c.peers[0].pull("v1", image)
		c.awaitReplicas(image, 3)
		c.peers[0].pin("namespace/shop", api.Pin{Image: c.fullName("v1")})
		_, err := c.peers[1].api.Evict(t.Context(), evict)
		require.ErrorContains(t, err, "pinned by namespace/shop")
		c.peers[0].pin("namespace/shop")

		away := c.peers[2]
		away.stop()
		_, err = c.peers[1].api.Evict(t.Context(), evict)
		require.NoError(t, err)
		away.start()
		c.await("every replica is gone", func() bool {
			return !slices.ContainsFunc(c.peers, func(p *peer) bool { return p.stores(image.Largest.Digest) })
		})
		c.up.Fail(testregistry.Down)
		_, err = away.try("v1", "")
		assert.Equal(t, http.StatusServiceUnavailable, testregistry.StatusOf(err))

		c.up.Fail(testregistry.Healthy)
		away.pull("v1", image)
		c.awaitReplicas(image, 3)
	})
}

func TestUnusedImagesExpireAndPinnedOnesDoNot(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, func(cfg *node.Config) { cfg.Expiry = 3 * time.Second })
		pinned := c.push("pinned", spec{Seed: 1})
		unused := c.push("unused", spec{Seed: 2, Shared: []testregistry.Blob{pinned.Largest}})
		c.peers[0].pin("cli", api.Pin{Image: c.fullName("pinned")})
		c.peers[0].pull("pinned", pinned)
		c.peers[0].pull("unused", unused)
		c.await("the unused image is stored", func() bool { return c.peers[0].stores(unused.Digest) }) // a pull does not wait for that
		c.await("the unused image goes", func() bool {
			return !slices.ContainsFunc(c.peers, func(p *peer) bool { return p.stores(unused.Digest) })
		})
		assert.Empty(t, c.listed(unused).Name)
		c.awaitReplicas(pinned, 2)
		c.up.Close()
		pullTogether(c.peers, "pinned", pinned)() // with the layer that they shared
	})
}

func TestBackgroundTrafficIsCappedButAPullIsNot(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, func(cfg *node.Config) { cfg.BackgroundRate = 16 * kib })
		image := c.push("v1", spec{Seed: 1, Layers: []int64{8 * mib}, NoIndex: true}) // over eight minutes at the cap
		c.peers[0].pull("v1", image)
		const fetched = `kuik_fetched_bytes_total{source="peer"}`
		c.await("repair begins", func() bool { return c.peers[1].metric(fetched) > 64*kib })
		c.peers[0].awaitProblem("UnderReplicated")
		assert.Less(t, c.peers[1].metric(fetched), float64(4*mib))
		c.peers[1].pull("v1", image)
	})
}

func flipByte(t *testing.T, path string, offset int64) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	b := make([]byte, 1)
	_, err = file.ReadAt(b, offset)
	require.NoError(t, err)
	b[0] ^= 0x40
	_, err = file.WriteAt(b, offset)
	require.NoError(t, err)
}

func TestADamagedChunkNeverReachesTheRuntime(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 4, func(cfg *node.Config) { cfg.ScrubRate = 0 })
		image := c.push("v1", spec{Seed: 1, Layers: []int64{mib}})
		c.peers[0].pull("v1", image)
		holders := c.awaitReplicas(image, 3)
		c.up.Close()
		for _, name := range holders[:2] {
			flipByte(t, c.named(name).blobPath(image.Largest.Digest), 700*kib)
		}
		c.named(holders[0]).pull("v1", image)
		c.outside(holders).pull("v1", image)
		assert.InDelta(t, 1, c.named(holders[0]).metric("kuik_damaged_blobs_total"), 0)
	})
}

func TestAPeerThatHasLostABlobIsNeitherCountedNorWaitedFor(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 4, func(cfg *node.Config) { cfg.ScrubRate = 0 })
		image := c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		holders := c.awaitReplicas(image, 3)
		c.up.Close()
		for _, name := range holders[:2] {
			require.NoError(t, os.Remove(c.named(name).blobPath(image.Largest.Digest)))
		}
		c.outside(holders).pull("v1", image) // records and the DHT still name them

		for _, p := range c.peers {
			c.await("all have it", func() bool { return slices.Contains(c.listed(image).Holders, p.cfg.Name) })
		}
		for _, p := range c.peers {
			require.NoError(t, os.Remove(p.blobPath(image.Largest.Digest)))
		}
		assert.Empty(t, c.listed(image).Holders)
	})
}

func TestTheScrubFindsDamageAndTheMeshHealsIt(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, func(cfg *node.Config) { cfg.ScrubRate = 1 << 30 })
		p, image := c.peers[1], c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		c.awaitReplicas(image, 2)
		c.up.Close()
		flipByte(t, p.blobPath(image.Largest.Digest), 5)
		c.await("the scrub notices", func() bool { return p.metric("kuik_damaged_blobs_total") == 1 })
		c.awaitReplicas(image, 2)
		c.peers[0].stop()
		p.pull("v1", image)
	})
}

func TestDamageToEveryFileOfTheDataDirectoryIsSurvived(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, func(cfg *node.Config) { cfg.ScrubRate = 1 << 30 })
		p, image := c.peers[1], c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		c.awaitReplicas(image, 2)
		c.up.Close()
		for name, damage := range map[string]func(path string) error{
			"emptied":     func(path string) error { return os.Truncate(path, 0) },
			"overwritten": func(path string) error { return os.WriteFile(path, image.Largest.Bytes()[:40*kib], 0o600) },
			"deleted":     os.Remove,
			"directories": func(path string) error {
				_ = os.Remove(path)
				return os.MkdirAll(filepath.Join(path, "x"), 0o700)
			},
		} {
			p.stop()
			paths, _ := p.files()
			for _, path := range paths {
				require.NoError(t, damage(path), name)
			}
			p.start()
			c.awaitFormed()
			c.await("healed after "+name, func() bool { return len(c.listed(image).Holders) == 2 })
			p.pull("v1", image)
		}
		c.stopAll()
		p.start()
		p.pull("v1", image)
	})
}

func TestWrongBytesFromAPeerAreNeverStoredAndThePeerIsNamed(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, replicas(1), func(cfg *node.Config) { cfg.ScrubRate = 0 })
		image := c.push("v1", spec{Seed: 1, Layers: []int64{100 * kib}})
		c.peers[0].pull("v1", image)
		c.awaitReplicas(image, 1)
		// Adding the CRC's own polynomial changes the bytes and not their checksum.
		wrong := image.Largest.Bytes()
		for i, b := range []byte{0xf1, 0x76, 0xec, 0x05, 0x01} {
			wrong[50+i] ^= b
		}
		require.NoError(t, os.WriteFile(c.peers[0].blobPath(image.Largest.Digest), wrong, 0o600))

		c.peers[1].pull("v1", image) // from upstream, in the end
		assert.Regexp(t, `received wrong bytes.*peer n0`, c.peers[1].log.String())
		c.awaitReplicas(image, 2)
		stored, err := os.ReadFile(c.peers[1].blobPath(image.Largest.Digest))
		require.NoError(t, err)
		assert.Equal(t, image.Largest.Digest, image.Largest.Digest.Algorithm().FromBytes(stored))
	})
}
