package download_test

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// request asks for the layer without a manifest, so that replication does not complete it after a restart.
func (s *scene) request(p *nodetest.Peer, repo ref.Repository, start, end int64) (io.ReadCloser, error) {
	item := record.Item{Digest: s.layer.Digest, Size: s.layer.Size}
	stream, err := p.Fetcher.Open(s.t.Context(), p.Fetcher.NewRequest(repo, nil, item, registries.AnonymousOnly()), start, end-start, nil)
	if err != nil {
		return nil, err
	}
	s.t.Cleanup(func() { stream.Close() })
	return stream, nil
}

// interrupt stops a peer that has the start of the layer and its third quarter. It returns how many bytes had arrived.
func (s *scene) interrupt(p *nodetest.Peer) (arrived int64) {
	s.t.Helper()
	limit(p.Host, 512*kib)
	stream, err := s.request(p, nodetest.Repository(), s.layer.Size/2, s.layer.Size*3/4)
	require.NoError(s.t, err)
	_, err = io.Copy(io.Discard, stream)
	require.NoError(s.t, err)
	require.NoError(s.t, stream.Close())
	arrived = p.Fetcher.Transfers()[0].Offset
	require.Less(s.t, arrived, s.layer.Size*3/4, "there is no gap")
	p.Stop()
	limit(p.Host, 0)
	time.Sleep(time.Second)
	s.Upstream.ResetCounts()
	return arrived
}

func flipByte(t *testing.T, path string, offset int64) {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	content[offset] ^= 0xff
	require.NoError(t, os.WriteFile(path, content, 0o600))
}

func TestARestartResumesFromPiecesThatCameOutOfOrder(t *testing.T) {
	for name, damaged := range map[string]int64{"intact": 0, "one is damaged": 1} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
				p := s.add(1, 0)[0]
				arrived := s.interrupt(p)
				if damaged > 0 {
					partials, _ := filepath.Glob(filepath.Join(p.Dir, "partial", "*"+s.layer.Digest.Encoded()))
					require.Len(t, partials, 1)
					flipByte(t, partials[0], s.layer.Size*5/8)
				}
				p = s.Restart(p)
				stream, err := s.request(p, nodetest.Repository(), 0, s.layer.Size)
				require.NoError(t, err)
				s.assertLayer(stream)
				require.NoError(t, stream.Close())
				s.awaitStored(p)
				// The chunks that were still filling are lost, one for each transfer.
				lost := (2 + damaged) * store.ChunkSize
				assert.LessOrEqual(t, s.Upstream.Counts().BlobBytes, s.layer.Size-arrived+lost)
			})
		})
	}
}

func TestAPullDoesNotWaitForASlowDiskToReadWhatWasLeft(t *testing.T) {
	run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
		p := s.add(1, 0)[0]
		s.interrupt(p)
		p = s.Restart(p)
		p.Disk.Delay(300 * time.Millisecond)
		began := time.Now()
		stream, err := s.request(p, nodetest.Repository(), 0, s.layer.Size)
		require.NoError(t, err)
		s.assertLayer(stream)
		assert.Less(t, time.Since(began), maxLoss)
	})
}

func TestWhatOneRepositoryLeftIsNotDisclosedToAnother(t *testing.T) {
	run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
		p := s.add(1, 0)[0]
		s.interrupt(p)
		p = s.Restart(p)
		s.Upstream.SetQuirks(testregistry.ClaimsEveryBlob)
		other := ref.Repository{Registry: nodetest.Registry, Path: "other/app"}
		s.Upstream.Push(other.Path, "v1", nodetest.NewImage(1))
		for _, start := range []int64{0, s.layer.Size / 2} {
			_, err := s.request(p, other, start, start+kib)
			assert.ErrorContains(t, err, "404")
		}
	})
}

func TestAnUnfinishedPrivateLayerIsNotDisclosedToARepositoryThatListsIt(t *testing.T) {
	for name, cache := range map[string]int64{"stored": 64 * mib, "relayed": tinyCache} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{2 * mib}, func(t *testing.T, s *scene) {
				const owner = "alice:secret"
				peers := s.add(2, 0, nodetest.MaxSize(cache))
				s.Upstream.Restrict(nodetest.Path, owner)
				listed := v1.Descriptor{MediaType: s.layer.MediaType, Digest: s.layer.Digest, Size: s.layer.Size}
				other := s.Upstream.Push("other/app", "v1", testregistry.NewImage(testregistry.Spec{Seed: 1, NoIndex: true, Listed: []v1.Descriptor{listed}}))
				gate := s.Upstream.Hold(s.layer.Digest, mib)
				pulled := make(chan error)
				go func() {
					_, err := peers[0].Pull("v1", owner)
					pulled <- err
				}()
				<-gate.Reached()
				for _, p := range peers {
					client := p.Client("other/app", "")
					_, err := client.Manifest(t.Context(), other.Digest)
					require.NoError(t, err)
					for _, header := range []http.Header{nil, {"Range": {"bytes=1000-2000"}}} {
						_, err := client.Open(t.Context(), http.MethodGet, "blobs/"+s.layer.Digest.String(), header)
						assert.Equal(t, http.StatusNotFound, testregistry.StatusOf(err), "%s: %v", p.Name, err)
					}
				}
				gate.Release()
				assert.NoError(t, <-pulled)
			})
		})
	}
}

func TestAResponseThatGoesOnFromADamagedCopyDoesNotEndWithWrongBytes(t *testing.T) {
	run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
		p := s.addHolders(1, 0)[0]
		// Upstream's wrong byte is the middle one too.
		flipByte(t, p.BlobPath(s.layer.Digest), s.layer.Size/2)
		s.Upstream.SetQuirks(testregistry.WrongBytes)
		n, err := io.Copy(io.Discard, s.open(s.runtime(p)))
		assert.Error(t, err)
		assert.Less(t, n, s.layer.Size)
	})
}
