package metadata

import (
	"context"
	"crypto/ed25519"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	testPeerTimeout = 400 * time.Millisecond
	testPlatform    = "linux/amd64"
	sampleSize      = OwnerCount * samplePerOwner
	// maxListed allows for the partial replicas that then complete, and for the owners, which list themselves.
	maxListed = sampleSize + OwnerCount*partialPerOwner + OwnerCount
)

// testPeer is a store and its mesh, without the rest of a peer.
type testPeer struct {
	*Store
	name string
	host *memnet.Host
	stop func()
}

// testMesh runs in fake time.
type testMesh struct {
	t       *testing.T
	network *memnet.Network
	peers   []*testPeer
}

func inMesh(t *testing.T, size int, test func(*testing.T, *testMesh)) {
	t.Helper()
	memnet.Bubble(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(10 * time.Second) }) // memberlist's last probe
		m := &testMesh{t: t, network: memnet.New()}
		for i := range size {
			m.add(fmt.Sprint("n", i), capability.All)
		}
		m.await("the mesh has formed", func(p *testPeer) bool {
			view := p.mesh.View()
			return len(view.Live) == size && view.Shared == capability.All
		})
		time.Sleep(syncInterval)
		test(t, m)
	})
}

func (m *testMesh) add(name string, capabilities mesh.Capabilities) *testPeer {
	t := m.t
	_, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	ring, err := secret.Parse([]byte("0123456789abcdef0123456789abcdef"))
	require.NoError(t, err)
	host := m.network.AddHost(name, memnet.Link{Latency: 250 * time.Microsecond})
	seeds := []string{"n0"}
	if len(m.peers) > 0 {
		seeds = []string{m.peers[0].name}
	}
	members, err := mesh.New(mesh.Config{
		Name: name, Zone: fmt.Sprint("zone", len(m.peers)%3), Listen: ":7440", Key: key, Ring: ring, Log: quiet(), Network: host,
		Capabilities: capabilities, RememberDead: time.Hour, Seeds: func(context.Context) []string { return seeds },
	})
	require.NoError(t, err)
	s := Open(Config{
		Path: filepath.Join(t.TempDir(), "records.db"), Disk: disk.NewMonitor(), Mesh: members, PeerTimeout: testPeerTimeout,
		Expiry: 720 * time.Hour, OnChange: func(record.Entry) {}, Log: quiet(),
	})
	s.db.shutDown() // other tests cover the disk, whose syncs take real time
	s.Start()
	require.NoError(t, members.Start())
	p := &testPeer{Store: s, name: name, host: host, stop: sync.OnceFunc(func() { members.Close(true); s.Close() })}
	t.Cleanup(p.stop)
	m.peers = append(m.peers, p)
	return p
}

func (m *testMesh) remove(names ...string) {
	defer m.checkCachedOwners()
	for _, name := range names {
		m.peer(name).stop()
		m.peers = slices.DeleteFunc(m.peers, func(p *testPeer) bool { return p.name == name })
	}
	m.await("all have seen them go", func(p *testPeer) bool { return len(p.mesh.View().Live) == len(m.peers) })
}

// checkCachedOwners compares the owners that each peer has updated change by change with those that a ranking of all peers gives.
func (m *testMesh) checkCachedOwners() {
	for _, p := range m.peers {
		for _, e := range p.All(record.KindImage) {
			view := p.mesh.View()
			assert.Equal(m.t, ownersOf(e.Repo, view), p.owners(e.Repo, view))
		}
	}
}

func (m *testMesh) peer(name string) *testPeer {
	return m.peers[slices.IndexFunc(m.peers, func(p *testPeer) bool { return p.name == name })]
}

// await waits until a condition holds on every peer, and returns how long that took.
func (m *testMesh) await(what string, holds func(*testPeer) bool) time.Duration {
	m.t.Helper()
	start := time.Now()
	for slices.ContainsFunc(m.peers, func(p *testPeer) bool { return !holds(p) }) {
		require.Less(m.t, time.Since(start), 3*time.Minute, "still waiting until %s", what)
		time.Sleep(50 * time.Millisecond)
	}
	return time.Since(start)
}

// calls returns how many calls of some methods the busiest peer served during an event, and how many all peers did.
func (m *testMesh) calls(event func(), methods ...string) (busiest, total int) {
	count := func(p *testPeer) (n int) {
		served := p.mesh.CallsServed()
		for _, method := range methods {
			n += served[method]
		}
		return n
	}
	before := map[*testPeer]int{}
	for _, p := range m.peers {
		before[p] = count(p)
	}
	event()
	for _, p := range m.peers {
		busiest = max(busiest, count(p)-before[p])
		total += count(p) - before[p]
	}
	return busiest, total
}

func (m *testMesh) onAll(do func(*testPeer)) {
	var doing sync.WaitGroup
	for _, p := range m.peers {
		doing.Go(func() { do(p) })
	}
	doing.Wait()
}

func (m *testMesh) owners(repo string) []string { return ownersOf(repo, m.peers[0].mesh.View()) }

// find returns the first peer for which a condition holds.
func (m *testMesh) find(holds func(*testPeer) bool) *testPeer {
	m.t.Helper()
	at := slices.IndexFunc(m.peers, holds)
	require.GreaterOrEqual(m.t, at, 0)
	return m.peers[at]
}

// stranger returns a peer that does not follow a repository.
func (m *testMesh) stranger(repo string) *testPeer {
	return m.find(func(p *testPeer) bool { return !p.OwnsShard(repo) && !slices.Contains(p.LocalRepositories(), repo) })
}

// listed returns the live holders that the first shard owner lists.
func (m *testMesh) listed(id record.ImageID) []string {
	owner := m.peer(m.owners(id.Repo)[0])
	return slices.DeleteFunc(listedPeers(owner.Image(id)), func(name string) bool { return !owner.mesh.View().Member(name).Live() })
}

func versionOf(repo string, version int) record.ImageID {
	return record.ImageID{Repo: repo, Digest: digest.FromString(fmt.Sprint(version))}
}

func rootOf(id record.ImageID) record.Item {
	return record.Item{Digest: id.Digest, MediaType: "manifest"}
}

// pull does to the records what a pull of a version by the tag "v" does.
func (p *testPeer) pull(repo string, version int) {
	id := versionOf(repo, version)
	p.Refresh(p.ctx, Query{Repo: repo, Tag: "v"})
	now := record.TimestampOf(time.Now())
	head := p.Tag(repo, "v").Head()
	if head.Digest != id.Digest {
		head = record.Move{Version: head.Version + 1, Time: int64(now), Writer: p.name, Digest: id.Digest}
	}
	p.Publish(p.ctx,
		record.Entry{Repo: repo, Tag: &record.Tag{Name: "v", History: []record.Move{head}}},
		record.Entry{Repo: repo, Image: &record.Image{Root: rootOf(id), LastUsed: now}})
	p.report(id, record.ReplicaStatus{Present: true})
	time.Sleep(100 * time.Millisecond)
	p.report(id, record.ReplicaStatus{Present: true, Platforms: testPlatform})
}

func (p *testPeer) report(id record.ImageID, status record.ReplicaStatus) {
	status.Peer = p.name
	status.Updated = p.Image(id).OldestStatus().Next(time.Now())
	p.WriteStatus(record.Entry{Repo: id.Repo, Image: &record.Image{Root: rootOf(id), Replicas: []record.ReplicaStatus{status}}})
}

// enlistsWithin reports whether the peer plans to ask that soon for one of its replicas to be listed.
func (p *testPeer) enlistsWithin(window time.Duration) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, replica := range p.unlisted {
		if time.Until(replica.due) < window {
			return true
		}
	}
	return false
}

// rollOut has every peer pull at the same moment.
func (m *testMesh) rollOut(repo string, version int) record.ImageID {
	m.onAll(func(p *testPeer) { p.pull(repo, version) })
	time.Sleep(3 * time.Second)
	return versionOf(repo, version)
}

// awaitRequests waits until the requests to be listed that a rollout has left over have been made and answered. Their times are random.
func (m *testMesh) awaitRequests() {
	m.await("no request is left over", func(p *testPeer) bool { return !p.enlistsWithin(time.Minute) })
	time.Sleep(time.Second)
}

// awaitSample waits until an image's listed peers have stopped changing, and all have the same record.
func (m *testMesh) awaitSample(id record.ImageID) {
	m.awaitRequests()
	owner := m.peer(m.owners(id.Repo)[0])
	m.await("the listed peers agree", func(p *testPeer) bool {
		return !owner.Image(id).Lists(p.name) || p.Get(id.Key()).Hash() == owner.Get(id.Key()).Hash()
	})
}

// Forming a large mesh costs more than anything that is then done in it, so all checks share one.
func TestRecordsInALargeMesh(t *testing.T) {
	inMesh(t, 62, func(t *testing.T, m *testMesh) {
		checkPinsAreFlooded(t, m)
		checkAJoinHurriesFewPeers(t, m)
		checkRecordsStayBounded(t, m)
		checkALatePullCostsOneCall(t, m)
		checkWhatIsPublishedIsSeenAtOnce(t, m)
		checkTombstonesReachUnlistedReplicas(t, m)
		checkATrimmedPeerKeepsItsReplica(t, m)
		checkAHungHomeOwnerIsPassedOver(t, m)
		checkUnlistedReplicasAreSought(t, m)
		checkUnlistedReplicasReplaceDeadOnes(t, m)
		checkAReleasedPeerGetsPlainRecords(t, m)
	})
}

func TestAnUnlistedReplicaIsListedOnceTheMeshIsSmall(t *testing.T) {
	inMesh(t, 2, func(t *testing.T, m *testMesh) {
		p := m.peers[0]
		id := versionOf("registry/app", 1)
		putAged(p.Store, record.Entry{Repo: id.Repo, Image: (&record.Image{Root: rootOf(id)}).WithUnlisted(record.ReplicaStatus{Peer: p.name, Present: true})})
		m.add("joined", capability.All)
		m.await("it is listed", func(other *testPeer) bool { return other.Image(id) != nil && other.Image(id).Lists(p.name) })
	})
}

func TestPinsThatAPartitionKeptApartAreExchangedWhenItHeals(t *testing.T) {
	inMesh(t, 4, func(t *testing.T, m *testMesh) {
		heal := m.network.Partition([]*memnet.Host{m.peers[0].host, m.peers[1].host}, []*memnet.Host{m.peers[2].host, m.peers[3].host})
		m.await("the halves have parted", func(p *testPeer) bool { return len(p.mesh.View().Live) == 2 })
		m.peers[0].Write(pinSet("left", 1, 0, record.Pin{Repo: "registry/app", Tag: "v"}))
		m.peers[3].Write(pinSet("right", 1, 0, record.Pin{Repo: "registry/app", Tag: "v"}))
		time.Sleep(time.Second)
		heal()
		m.await("the halves have met", func(p *testPeer) bool { return len(p.mesh.View().Live) == 4 })
		took := m.await("all have both", func(p *testPeer) bool { return len(p.All(record.KindPins)) == 2 })
		assert.Less(t, took, 5*time.Second) // a dial that began in the partition waits for TCP to try again
	})
}

func checkPinsAreFlooded(t *testing.T, m *testMesh) {
	busiest, _ := m.calls(func() {
		m.peer(m.owners(pinShard)[0]).Publish(t.Context(), pinSet("shop", 1, 0, record.Pin{Repo: "registry/app", Tag: "v"}))
		took := m.await("the pin is known", func(p *testPeer) bool { return p.PinSet("shop").Version == 1 })
		assert.Less(t, took, 500*time.Millisecond)
		time.Sleep(time.Second)
	}, "records.push")
	assert.LessOrEqual(t, busiest, floodWidth+2)

	// One that is no longer news spreads by the syncs.
	m.peers[7].Receive(pinSet("old", 1, time.Hour, record.Pin{Repo: "registry/app", Tag: "v"}))
	m.await("the old pin is known", func(p *testPeer) bool { return p.PinSet("old").Version == 1 })
}

func checkRecordsStayBounded(t *testing.T, m *testMesh) {
	id := m.rollOut("registry/bounded", 1)
	m.awaitRequests()
	listed := m.listed(id)
	assert.GreaterOrEqual(t, len(listed), sampleSize-samplePerOwner)
	assert.LessOrEqual(t, len(listed), maxListed)
	want := m.peer(m.owners(id.Repo)[0]).Get(id.Key()).Hash()
	for _, p := range m.peers {
		assert.True(t, p.Image(id).Replica(p.name).Covers(testPlatform), "%s has forgotten its replica", p.name)
		if slices.Contains(listed, p.name) || p.OwnsShard(id.Repo) {
			assert.Equal(t, want, p.Get(id.Key()).Hash(), "%s follows the record, and differs", p.name)
		}
	}

	// A peer that is offered a replica is listed, although the sample is full.
	offered := m.stranger(id.Repo)
	offered.Resend(id.Key())
	time.Sleep(time.Second)
	assert.Contains(t, m.listed(id), offered.name)

	// Unlisted peers keep the record, and do not all hand it to the owners.
	time.Sleep(unfollowedLifetime)
	_, pushes := m.calls(func() { m.onAll(func(p *testPeer) { p.CollectGarbage(t.Context(), time.Hour) }) }, "records.push")
	assert.Zero(t, pushes)
	assert.NotNil(t, m.stranger(id.Repo).Image(id))
}

func checkALatePullCostsOneCall(t *testing.T, m *testMesh) {
	const repo = "registry/late"
	late := m.stranger(repo)
	for version := range 3 {
		m.onAll(func(p *testPeer) {
			if p != late {
				p.pull(repo, version)
			}
		})
		time.Sleep(3 * time.Second)
	}
	owner := m.peer(homeOwner(late.name, m.owners(repo), late.mesh.View()))
	before := owner.Image(versionOf(repo, 2))
	_, calls := m.calls(func() {
		late.pull(repo, 2)
		time.Sleep(3 * time.Second)
	}, "records.read", "records.relay", "records.enlist")
	assert.Equal(t, 1, calls)
	assert.Equal(t, before, owner.Image(versionOf(repo, 2)), "the pull changed the record")
	assert.NotEmpty(t, late.Image(versionOf(repo, 2)).Replicas)
	assert.Nil(t, late.Image(versionOf(repo, 1)), "it was sent an image that it would never serve")

	late.Search(t.Context(), Query{Repo: repo, Tag: "v"})
	assert.NotNil(t, late.Image(versionOf(repo, 0)))
}

func checkWhatIsPublishedIsSeenAtOnce(t *testing.T, m *testMesh) {
	const repo = "registry/moving"
	query := Query{Repo: repo, Tag: "v"}
	for version, writer := range m.peers[:4] {
		move := record.Move{Version: uint64(version + 1), Digest: versionOf(repo, version).Digest}
		writer.Publish(t.Context(), record.Entry{Repo: repo, Tag: &record.Tag{Name: "v", History: []record.Move{move}}})
		m.onAll(func(p *testPeer) {
			p.Refresh(t.Context(), query)
			assert.Equal(t, move, p.Tag(repo, "v").Head(), p.name)
		})
	}

	// A home owner that has missed a move finds it at the other owners.
	reader := m.stranger(repo)
	view := reader.mesh.View()
	other := ownersFor(reader.name, m.owners(repo), view)[1]
	move := record.Move{Version: 9, Digest: versionOf(repo, 9).Digest}
	time.Sleep(2 * checkLifetime)
	putAged(m.peer(other).Store, record.Entry{Repo: repo, Tag: &record.Tag{Name: "v", History: []record.Move{move}}})
	reader.RefreshOrSearch(t.Context(), query)
	assert.Equal(t, move, reader.Tag(repo, "v").Head())
}

func checkTombstonesReachUnlistedReplicas(t *testing.T, m *testMesh) {
	id := m.rollOut("registry/evicted", 1)
	tombstone := &record.Image{Root: rootOf(id), EvictedAt: record.TimestampOf(time.Now())}
	m.stranger(id.Repo).Publish(t.Context(), record.Entry{Repo: id.Repo, Image: tombstone})
	took := m.await("the tombstone is known", func(p *testPeer) bool { return p.Image(id).Tombstoned() })
	assert.Less(t, took, time.Second)

	// A use that would otherwise be too close to the last still cancels it.
	time.Sleep(time.Second)
	m.stranger(id.Repo).pull(id.Repo, 1)
	assert.False(t, m.peer(m.owners(id.Repo)[0]).Image(id).Tombstoned())
}

func checkATrimmedPeerKeepsItsReplica(t *testing.T, m *testMesh) {
	id := m.rollOut("registry/trimmed", 1)
	// A trim spares a status that its writer has not seen, and a request that is left over would list the peer again.
	m.awaitSample(id)
	listed := without(m.listed(id), m.owners(id.Repo)...)
	trimmer := m.peer(listed[0])
	dropped := m.peer(listed[1])
	trim := trimmer.Image(id).TrimTo(without(m.listed(id), dropped.name))
	trimmer.Write(record.Entry{Repo: id.Repo, Image: &record.Image{Root: rootOf(id), Trim: trim}})
	time.Sleep(time.Second)
	dropped.syncWith(dropped.mesh.View().Member(m.owners(id.Repo)[0]))
	time.Sleep(time.Second)
	assert.NotContains(t, m.listed(id), dropped.name, "%s wrote %+v, and the owner has %+v", trimmer.name, trim, m.peer(m.owners(id.Repo)[0]).Image(id))
	assert.False(t, dropped.Image(id).Lists(dropped.name))
	assert.True(t, dropped.Image(id).Replica(dropped.name).Covers(testPlatform))

	dropped.Resend(id.Key())
	time.Sleep(time.Second)
	assert.Contains(t, m.listed(id), dropped.name)
}

func checkAHungHomeOwnerIsPassedOver(t *testing.T, m *testMesh) {
	const repo = "registry/hung"
	reader := m.stranger(repo)
	home := m.peer(homeOwner(reader.name, m.owners(repo), reader.mesh.View()))
	home.pull(repo, 1)
	time.Sleep(time.Second)
	heal := m.network.Isolate(home.host)
	start := time.Now()
	reader.Refresh(t.Context(), Query{Repo: repo, Tag: "v"})
	assert.Less(t, time.Since(start), testPeerTimeout)
	assert.NotNil(t, reader.Image(versionOf(repo, 1)))
	heal()
	time.Sleep(time.Second)
	m.await("no peer is suspect", func(p *testPeer) bool { return len(p.mesh.View().Responsive) == len(m.peers) })
}

func checkAJoinHurriesFewPeers(t *testing.T, m *testMesh) {
	const watched = 2 * syncInterval
	_, syncs := m.calls(func() {
		joined := m.add("joined", capability.All)
		time.Sleep(watched)
		assert.EqualValues(t, 1, joined.PinSet("shop").Version)
	}, "records.summary")
	routine := (len(m.peers) + OwnerCount) * int(watched/syncInterval)
	assert.Less(t, syncs, routine+len(m.peers), "every peer has hurried")
}

func checkUnlistedReplicasReplaceDeadOnes(t *testing.T, m *testMesh) {
	id := m.rollOut("registry/survivor", 1)
	m.rollOut(id.Repo, 1) // every peer now knows the whole sample
	m.awaitRequests()
	_, requests := m.calls(func() {
		m.remove(without(m.listed(id), m.owners(id.Repo)...)[0])
		time.Sleep(2 * time.Second)
	}, "records.enlist")
	assert.Zero(t, requests, "one death had the unlisted peers call")

	doomed := slices.Concat(m.listed(id), m.owners(id.Repo))
	slices.Sort(doomed)
	m.remove(slices.Compact(doomed)...)
	require.True(t, isLarge(m.peers[0].mesh.View()))
	time.Sleep(5 * time.Second)
	assert.GreaterOrEqual(t, len(m.listed(id)), samplePerOwner)
	assert.LessOrEqual(t, len(m.listed(id)), maxListed)
	assert.Equal(t, id.Digest, m.peer(m.owners(id.Repo)[0]).Tag(id.Repo, "v").Head().Digest, "the tag went with the owners")
}

func checkUnlistedReplicasAreSought(t *testing.T, m *testMesh) {
	id := m.rollOut("registry/sought", 1)
	// The unlisted peers go on believing that the listed ones have the image.
	listed := m.listed(id)
	last := without(listed, m.owners(id.Repo)...)[0]
	for _, name := range without(listed, last) {
		m.peer(name).report(id, record.ReplicaStatus{})
	}
	time.Sleep(time.Second)
	m.remove(last)
	require.True(t, isLarge(m.peers[0].mesh.View()))
	time.Sleep(5 * time.Second)
	assert.GreaterOrEqual(t, len(m.listed(id)), samplePerOwner)
}

func checkAReleasedPeerGetsPlainRecords(t *testing.T, m *testMesh) {
	released := m.add("released", 0)
	m.await("the capability is withdrawn", func(p *testPeer) bool {
		view := p.mesh.View()
		return len(view.Live) == len(m.peers) && view.Shared == 0
	})
	m.checkCachedOwners()
	repo := "registry/mixed"
	for !released.OwnsShard(repo) {
		repo += "x"
	}
	_, newCalls := m.calls(func() {
		for _, p := range m.peers {
			p.pull(repo, 1)
		}
		time.Sleep(3 * time.Second)
	}, "records.read", "records.relay", "records.enlist")
	assert.Zero(t, newCalls)
	id := versionOf(repo, 1)
	listed := m.listed(id)
	assert.LessOrEqual(t, len(listed), maxListed)

	// A released peer would send back what a trim drops.
	owner := m.peer(without(m.owners(repo), released.name)[0])
	owner.Write(record.Entry{Repo: repo, Image: &record.Image{Root: rootOf(id), Trim: owner.Image(id).TrimTo(listed[:1])}})
	time.Sleep(time.Second)
	assert.Equal(t, listed, m.listed(id))
	assert.Equal(t, released.Get(id.Key()).Hash(), owner.Get(id.Key()).Hash())
}
