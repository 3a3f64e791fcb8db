// Package dht finds the peers that have announced a key, in a one-hop Kademlia DHT.
//
// Every peer has the whole member list, so it goes straight to a key's owners, which are the closest
// members, and needs no traffic to keep its routing table. The key space and the messages
// are those of libp2p's DHT, in which the first release walks to the same owners.
//
// An announcement cannot be withdrawn and may be lost, so results are only hints.
package dht

import (
	"context"
	"sync"

	"github.com/ipfs/go-cid"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/multiformats/go-multihash"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
)

// ownerCount is how many members store an announcement. The first release stores its own with bucketSize, which include these.
const ownerCount = 3

// Config is what the DHT needs from its peer.
type Config struct {
	Endpoint *rpc.Endpoint
	// Members lists the live members, this peer included. Epoch changes whenever that list does.
	Members func() []Member
	Epoch   func() uint64
	// Responsive reports whether a member can be expected to respond promptly.
	Responsive func(peer.ID) bool
	// Held, which may be nil, lists all the keys that this peer has, newest first.
	Held func() []string
	// OnRequest is called with the name of each request that this peer serves.
	OnRequest func(name string)
}

// DHT is one peer's part of the table. It is safe for concurrent use.
type DHT struct {
	cfg       Config
	providers *providerStore
	wake      loop.Signal

	tableMu    sync.Mutex
	lastTable  *table
	tableEpoch uint64

	pendingMu sync.Mutex
	pending   []string // keys that have yet to be announced, with the newest last
}

// New registers the DHT's protocol with the endpoint. Nothing is announced until Run.
func New(cfg Config) *DHT {
	d := &DHT{cfg: cfg, providers: newProviderStore(), wake: loop.NewSignal()}
	cfg.Endpoint.HandleStream(kademliaProtocol, d.serve)
	return d
}

// table is built when it is first needed after a change of members.
func (d *DHT) table() *table {
	d.tableMu.Lock()
	defer d.tableMu.Unlock()
	epoch := d.cfg.Epoch()
	if d.lastTable == nil || epoch != d.tableEpoch {
		d.lastTable = newTable(d.cfg.Members())
		d.tableEpoch = epoch
	}
	return d.lastTable
}

func contentID(key string) cid.Cid {
	sum, _ := multihash.Sum([]byte(key), multihash.SHA2_256, -1) // SHA-256 is always available
	return cid.NewCidV1(cid.Raw, sum)
}

// Find calls found once for each peer that has announced key, until found returns false, the owners have answered or ctx ends.
func (d *DHT) Find(ctx context.Context, key string, found func(peer.ID) (more bool)) {
	var asking sync.WaitGroup
	defer asking.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	hash := contentID(key).Hash()
	// This peer may have been an owner when the key was announced.
	answers := make(chan []peer.ID, 1+ownerCount)
	answers <- d.providers.get(pointOf(hash))
	expected := 1
	// The members that stand in for unresponsive owners may have been owners too.
	for _, owner := range d.table().closest(pointOf(hash), bucketSize) {
		if expected < cap(answers) && d.cfg.Responsive(owner.ID) {
			expected++
			asking.Go(func() {
				ids, _ := d.getProviders(ctx, owner, hash) // the other owners make up for one that fails
				answers <- ids
			})
		}
	}
	seen := map[peer.ID]bool{}
	for range expected {
		for _, id := range <-answers {
			if !seen[id] && !found(id) {
				return
			}
			seen[id] = true
		}
	}
}
