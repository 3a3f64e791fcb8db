package metadata

import (
	"context"
	"crypto/ed25519"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func quiet() *slog.Logger { return slog.New(slog.DiscardHandler) }

func start(t *testing.T, name string, seeds ...string) *Store {
	t.Helper()
	return startWith(t, name, capability.All, seeds...)
}

func startWith(t *testing.T, name string, capabilities mesh.Capabilities, seeds ...string) *Store {
	t.Helper()
	_, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	ring, err := secret.Parse([]byte("0123456789abcdef0123456789abcdef"))
	require.NoError(t, err)
	m, err := mesh.New(mesh.Config{
		Name: name, Listen: "127.0.0.1:0", Key: key, Ring: ring, Log: quiet(),
		Capabilities: capabilities, Seeds: func(context.Context) []string { return seeds },
	})
	require.NoError(t, err)
	s := Open(Config{
		Path: filepath.Join(t.TempDir(), "records.db"), Disk: disk.NewMonitor(), Mesh: m, PeerTimeout: time.Minute,
		OnChange: func(record.Entry) {}, Log: quiet(),
	})
	s.Start()
	require.NoError(t, m.Start())
	t.Cleanup(func() { m.Close(false); s.Close() })
	return s
}

func image(n int, lastUsed time.Time, replicas ...record.ReplicaStatus) record.Entry {
	root := record.Item{Digest: digest.FromString(fmt.Sprint(n)), MediaType: "manifest"}
	return record.Entry{Repo: fmt.Sprint("registry/app", n%50), Image: &record.Image{Root: root, LastUsed: record.TimestampOf(lastUsed), Replicas: replicas}}
}

func TestRecordsThatWereNeverPushedConverge(t *testing.T) {
	a := start(t, "a")
	b, now := start(t, "b", a.mesh.Address()), time.Now()
	for n := range 3000 {
		[]*Store{a, b}[n%2].Receive(image(n/2+n%2*500, now, record.ReplicaStatus{Peer: fmt.Sprint(n % 2), Updated: 1}))
	}
	b.Receive(pinSet("cli", 1, 0))
	require.Eventually(t, func() bool {
		ofA := a.summarize("b").sum
		ofB := b.summarize("a").sum
		return ofA == ofB && len(a.All(record.KindImage)) == 2000
	}, time.Minute, 20*time.Millisecond)
	assert.Len(t, a.Get(image(700, now).Key()).Image.Replicas, 2)
	assert.Len(t, a.All(record.KindPins), 1)

	sum := a.summarize("b").sum
	reply, err := b.handleSummary(t.Context(), mesh.Member{Name: "a"}, summaryRequest{sum})
	require.NoError(t, err)
	assert.Empty(t, reply.Buckets, "peers that agree exchange more than a sum")
}

func TestPeersCompareOnlyTheFieldsThatBothKnow(t *testing.T) {
	a := start(t, "a")
	b, released := start(t, "b", a.mesh.Address()), startWith(t, "released", 0, a.mesh.Address())
	plain, sparse := image(1, time.Unix(1e9, 0)), image(1, time.Unix(1e9, 0))
	sparse.Image.Absences = []record.Absence{{Digest: digest.FromString("child")}}
	b.Receive(plain)
	a.Receive(sparse)
	require.Eventually(t, func() bool {
		return len(b.Get(plain.Key()).Image.Absences) == 1 && a.mesh.View().Member("released").Live()
	}, time.Minute, 20*time.Millisecond)

	// A released peer drops the field, and hashes what is left.
	sum := a.summarize(released.mesh.Name()).sum
	assert.Equal(t, xxhash.Sum64(plain.Encode()), sum)
}

func TestGarbageCollectionRemovesOnlyWhatNobodyNeeds(t *testing.T) {
	s, now, expiry := start(t, "a"), time.Now(), 24*time.Hour
	ancient, hoursAgo := now.Add(-2*expiry), now.Add(-3*time.Hour)
	held, pinned, expired := image(0, ancient, record.ReplicaStatus{Peer: "a", Present: true}), image(1, ancient), image(2, ancient, record.ReplicaStatus{Peer: "gone", Present: true})
	elsewhere, givenUp, tombstone := image(3, hoursAgo, record.ReplicaStatus{Peer: "b", Present: true}), image(4, hoursAgo), image(5, ancient)
	tombstone.Image.EvictedAt = record.TimestampOf(hoursAgo)
	tag := func(e record.Entry) record.Entry {
		return record.Entry{Repo: e.Repo, Tag: &record.Tag{Name: "v1", History: []record.Move{{Digest: e.Image.Root.Digest}}}}
	}
	s.Write(held, pinned, expired, elsewhere, givenUp, tombstone, tag(pinned), tag(expired),
		record.Entry{Pins: &record.PinSet{Owner: "cli", Pins: []record.Pin{{Repo: pinned.Repo, Tag: "v1"}}}})
	s.CollectGarbage(t.Context(), expiry)
	s.CollectGarbage(t.Context(), expiry)
	var left []string
	for _, e := range slices.Concat(s.All(record.KindImage), s.All(record.KindTag)) {
		left = append(left, e.Repo)
	}
	assert.ElementsMatch(t, []string{held.Repo, pinned.Repo, pinned.Repo, elsewhere.Repo, tombstone.Repo}, left)
}

func pinSet(owner string, version uint64, age time.Duration, pins ...record.Pin) record.Entry {
	return record.Entry{Pins: &record.PinSet{Owner: owner, Version: version, Time: record.TimestampOf(time.Now().Add(-age)), Pins: pins}}
}

// putAged stores entries as if they had been written when they were new.
func putAged(s *Store, entries ...record.Entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range entries {
		s.put(e)
	}
}

func TestAnEmptiedPinSetIsCollectedAndDoesNotComeBack(t *testing.T) {
	s := start(t, "a")
	require.Eventually(t, func() bool { return s.mesh.View().Shared == capability.All }, time.Minute, 10*time.Millisecond)
	const old = 2 * emptyPinSetLifetime
	pin := record.Pin{Repo: "registry/app", Tag: "v1"}
	emptied, recent, inUse := pinSet("ci-1", 7, old), pinSet("ci-2", 2, time.Hour), pinSet("shop", 1, old, pin)
	putAged(s, emptied, recent, inUse)

	s.CollectGarbage(t.Context(), time.Hour)
	s.Receive(emptied)
	assert.Zero(t, s.Get(emptied.Key()))
	assert.Equal(t, recent, s.Get(recent.Key()))
	assert.Equal(t, inUse, s.Get(inUse.Key()))
	assert.EqualValues(t, 7, s.PinSet("ci-1").Version, "the owner's next set would lose to one that a returning peer has")

	// It still replaces the earlier pins on a peer that missed it.
	s.Receive(pinSet("shop", 2, old))
	assert.Empty(t, s.PinSet("shop").Pins)
}

func TestEmptiedPinSetsAreKeptWhileAReleasedPeerWouldSendThemBack(t *testing.T) {
	s := start(t, "a")
	startWith(t, "released", 0, s.mesh.Address())
	require.Eventually(t, func() bool { return s.mesh.View().Member("released").Live() }, time.Minute, 10*time.Millisecond)
	emptied := pinSet("ci-1", 7, 2*emptyPinSetLifetime)
	putAged(s, emptied)
	s.CollectGarbage(t.Context(), time.Hour)
	assert.Equal(t, emptied, s.Get(emptied.Key()))
}

func TestRandomDamageToTheFileYieldsOnlyTrueRecords(t *testing.T) {
	original, truth := &database{path: filepath.Join(t.TempDir(), "records.db")}, map[uint64]bool{}
	var all []change
	for n := range 400 {
		e := image(n, time.Unix(1e9, 0))
		all, truth[e.Hash()] = append(all, change{e.Key(), e}), true
	}
	require.NoError(t, original.rewrite(all))
	var used int64
	require.NoError(t, original.bolt.View(func(tx *bolt.Tx) error { used = tx.Size(); return nil }))
	original.close()
	intact, err := os.ReadFile(original.path)
	require.NoError(t, err)
	intact = intact[:used]

	salvaged := 0
	for seed := range uint64(150) {
		r, data := rand.New(rand.NewPCG(seed, 0)), slices.Clone(intact)
		for range 1 + r.IntN(20) {
			// Mostly where a page describes itself and its elements.
			data[r.IntN(len(data)/4096)*4096+r.IntN(16<<r.IntN(9))] = byte(r.Uint32())
		}
		path := filepath.Join(t.TempDir(), "records.db")
		require.NoError(t, os.WriteFile(path, data[:len(data)>>(r.IntN(8)/7)], 0o600))
		d := openDatabase(path, quiet(), func(e record.Entry) {
			require.True(t, truth[e.Hash()], "seed %d", seed)
			salvaged++
		})
		if d.bolt == nil || write(d.bolt, all[:5]) != nil {
			d.close()
			require.NoError(t, d.rewrite(all[:5]), "seed %d", seed)
		}
		d.close()
	}
	assert.Greater(t, salvaged, 150*400/4)
}

func FuzzValue(f *testing.F) {
	f.Add(encodeValue(image(1, time.Unix(1e9, 0))))
	f.Add([]byte{0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, value []byte) {
		if e, err := decodeValue(value); err == nil {
			require.NoError(t, e.Validate())
		}
	})
}

func TestTheFileTellsABriefStopFromALongOne(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "records.db")
		open := func() *database { return openDatabase(path, quiet(), func(record.Entry) {}) }
		db := open()
		require.NoError(t, db.rewrite(nil))
		for _, down := range []time.Duration{time.Second, time.Hour} {
			time.Sleep(24 * time.Hour) // without a change to any record
			db.shutDown()
			time.Sleep(down)
			db = open()
			assert.Equal(t, down == time.Second, db.stoppedBriefly, down)
		}
		db.shutDown()
	})
}
