package metadata

import (
	"crypto/ed25519"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const goldenRepo = "docker.io/library/nginx"

// goldenEntries has one of each kind. Their fields have golden bytes in their own package.
func goldenEntries() []record.Entry {
	const at = record.Timestamp(1_700_000_000_000)
	root := record.Item{Digest: digest.FromString("manifest"), Size: 400, MediaType: "application/vnd.oci.image.manifest.v1+json"}
	return []record.Entry{
		{Repo: goldenRepo, Image: &record.Image{Root: root, Replicas: []record.ReplicaStatus{{Peer: "b", Updated: at, Present: true}}, LastUsed: at}},
		{Repo: goldenRepo, Tag: &record.Tag{Name: "1.27", History: []record.Move{{Version: 1, Time: int64(at), Writer: "b", Digest: root.Digest}}}},
		{Repo: goldenRepo, Grants: &record.Grants{All: []record.Grant{{CredentialHash: "hash", Updated: at}}}},
		{Repo: goldenRepo, List: &record.List{ID: "tags", Updated: at, Status: 200, Body: []byte("1.27")}},
		{Pins: &record.PinSet{Owner: "cli", Version: 1, Time: at, Pins: []record.Pin{{Repo: goldenRepo, Tag: "1.27"}}}},
	}
}

func TestGoldenCalls(t *testing.T) {
	entries := goldenEntries()
	query := Query{Repo: goldenRepo, Tag: "1.27", Digest: digest.FromString("manifest"), Keys: []record.Key{entries[0].Key()}}
	golden.Call[lookupRequest, []record.Entry](t, "records.lookup", lookupRequest{Query: query, Have: []uint64{1, 1 << 63}}, entries)
	golden.CBOR(t, "lookup-of-pins", lookupRequest{})
	golden.Call[[]record.Entry, struct{}](t, "records.push", entries, struct{}{})
	golden.Call[summaryRequest, summaryReply](t, "records.summary", summaryRequest{Sum: 1 << 63}, summaryReply{Buckets: []uint64{0, 1 << 63}})
	golden.Call[differenceRequest, differenceReply](t, "records.difference",
		differenceRequest{Buckets: []byte{0, 255}, Have: []uint64{1 << 63}},
		differenceReply{Entries: entries, Want: []uint64{1 << 62}, More: true})
	golden.Call[readRequest, readReply](t, "records.read",
		readRequest{Query: query, Have: []uint64{1 << 63}, Reach: reachAuthoritative}, readReply{Entries: entries, Authoritative: true})
	golden.CBOR(t, "reaches", []reach{reachOwners, reachAuthoritative, reachAll})
	golden.Call[[]record.Entry, struct{}](t, "records.relay", entries, struct{}{})
	golden.Call[enlistRequest, []record.Entry](t, "records.enlist", enlistRequest{Update: entries[0], Have: []uint64{1 << 63}}, entries)
}

// openGolden opens the records in dir for a peer that never meets another.
func openGolden(t *testing.T, dir string) *Store {
	t.Helper()
	ring, err := secret.Parse([]byte("0123456789abcdef0123456789abcdef"))
	require.NoError(t, err)
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	m, err := mesh.New(mesh.Config{Name: "a", Listen: "127.0.0.1:0", Key: key, Ring: ring, Log: quiet()})
	require.NoError(t, err)
	t.Cleanup(func() { m.Close(false) })
	return Open(Config{
		Path: filepath.Join(dir, "records.db"), Disk: disk.NewMonitor(), Mesh: m, PeerTimeout: time.Minute,
		OnChange: func(record.Entry) {}, Log: quiet(),
	})
}

func saveGolden(t *testing.T, dir string) {
	t.Helper()
	s := openGolden(t, dir)
	s.Receive(goldenEntries()...)
	s.Close()
}

// storedRows lists what a release reads of the file. Its pages differ with the machine and the order of writes.
func storedRows(t *testing.T, dir string) string {
	t.Helper()
	db, err := bolt.Open(filepath.Join(dir, "records.db"), 0o600, &bolt.Options{ReadOnly: true})
	require.NoError(t, err)
	defer db.Close()
	var rows strings.Builder
	require.NoError(t, db.View(func(tx *bolt.Tx) error {
		bucket := tx.Bucket([]byte("records"))
		require.NotNil(t, bucket)
		return bucket.ForEach(func(key, value []byte) error {
			_, err := fmt.Fprintf(&rows, "%q %x\n", key, value)
			return err
		})
	}))
	return rows.String()
}

func TestGoldenRecordsOnDisk(t *testing.T) {
	released := golden.Directory(t, "data", func(dir string) { saveGolden(t, dir) })
	written := t.TempDir()
	saveGolden(t, written)
	assert.Equal(t, storedRows(t, released), storedRows(t, written))

	s := openGolden(t, released)
	defer s.Close()
	for _, entry := range goldenEntries() {
		assert.Equal(t, entry, s.Get(entry.Key()))
	}
}

func TestGoldenSums(t *testing.T) {
	s := openGolden(t, t.TempDir())
	defer s.Close()
	s.Receive(goldenEntries()...)
	summary := s.summarize("b")
	golden.CBOR(t, "buckets", summary.buckets)
	golden.CBOR(t, "sum", summary.sum)
}

func TestGoldenShardOwners(t *testing.T) {
	view := &mesh.View{Live: strings.Fields("a b c d e f g h i j")}
	golden.Equal(t, "keepers", fmt.Sprintln(ownersOf(goldenRepo, view), ownersOf("quay.io/team/app", view)))
}
