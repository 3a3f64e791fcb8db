// Package inventory works out where each image stands, from the records, the
// roster and the store, and keeps this peer's claims true.
package inventory

import (
	"slices"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/ledger"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// Policy is the operator's wishes.
type Policy struct {
	Replicas    int
	RepairDelay time.Duration
	Expiry      time.Duration
	// Platforms to keep. The default is those of the live peers.
	Platforms []string
}

// ID names an image.
type ID struct {
	Repo   string        `cbor:"Repo"`
	Digest digest.Digest `cbor:"Digest"`
}

func (id ID) String() string { return id.Repo + "@" + id.Digest.String() }

// IDOf names an image's entry.
func IDOf(e record.Entry) ID { return ID{e.Repo, e.Image.Root.Digest} }

// Inventory is safe for concurrent use.
type Inventory struct {
	Policy
	Mesh   *mesh.Mesh
	Ledger *ledger.Ledger
	Store  *store.Store

	started time.Time

	// claiming orders this peer's writes to its claims, and keeps blobs from going while one is made.
	claiming sync.Mutex
	learning sync.Mutex

	mu        sync.Mutex
	epoch     uint64
	changedAt time.Time
	platforms []string
	inUse     map[ID]int
}

// New returns an inventory.
func New(policy Policy, m *mesh.Mesh, l *ledger.Ledger, s *store.Store) *Inventory {
	policy.Platforms = slices.Compact(slices.Sorted(slices.Values(policy.Platforms)))
	return &Inventory{Policy: policy, Mesh: m, Ledger: l, Store: s, started: time.Now(), inUse: map[ID]int{}}
}

// cluster returns the platforms to keep, sorted, and when the mesh last changed.
func (inv *Inventory) cluster(view *mesh.View) ([]string, time.Time) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if inv.platforms == nil || view.Epoch > inv.epoch {
		inv.epoch, inv.changedAt, inv.platforms = view.Epoch, time.Now(), inv.Platforms
		if len(inv.platforms) == 0 {
			for _, member := range view.Members {
				// A platform whose last node is rebooting is still wanted.
				// An incompatible peer's platform may be unknown.
				if member.Platform != "" && (member.Live() || time.Since(member.Since) < inv.RepairDelay) {
					inv.platforms = append(inv.platforms, member.Platform)
				}
			}
			slices.Sort(inv.platforms)
			inv.platforms = slices.Clone(slices.Compact(inv.platforms))
		}
	}
	return inv.platforms, inv.changedAt
}

// KeptPlatforms returns the platforms whose content makes a copy complete.
func (inv *Inventory) KeptPlatforms() []string {
	platforms, _ := inv.cluster(inv.Mesh.View())
	return platforms
}

// Use protects an image's local content from eviction until release is called.
func (inv *Inventory) Use(id ID) (release func()) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	inv.inUse[id]++
	return sync.OnceFunc(func() {
		inv.mu.Lock()
		defer inv.mu.Unlock()
		if inv.inUse[id]--; inv.inUse[id] == 0 {
			delete(inv.inUse, id)
		}
	})
}

// InUse reports whether an image is being pulled or completed here.
func (inv *Inventory) InUse(id ID) bool {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	return inv.inUse[id] > 0
}

// Has reports whether an item is stored and is the repository's to serve.
func (inv *Inventory) Has(item record.Item) bool {
	return item.Proven && inv.Store.Has(item.Digest, item.Size)
}

// Hints names the other live peers that have the image whole for some platform.
func (inv *Inventory) Hints(image *record.Image) []string {
	var holders []string
	view := inv.Mesh.View()
	for _, claim := range image.Claims {
		if claim.Platforms != "" && claim.Peer != inv.Mesh.Name() && view.Member(claim.Peer).Live() {
			holders = append(holders, claim.Peer)
		}
	}
	return holders
}
