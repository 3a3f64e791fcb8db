// Package shards builds the controller's inventory from the records of the shard owners.
//
// The controller reads each repository from one of its owners, directly, so no peer calls another for it. It asks that peer
// for the versions of its shards, and then for the images of those that have changed. It asks more often about a repository
// whose images or demands have changed lately. A slow pass over all peers finds the repositories that no workload names.
package shards

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// passTime is how long a pass over all peers takes.
	passTime = 10 * time.Minute
	// minPassStep is the fewest peers that a read takes for the pass. A mesh of this size is read whole each time.
	minPassStep = 16
	// startLimit is how long one step of a read goes on starting requests, so that many silent peers do not hold up the inventory.
	// The first has longer: an image that it did not get to would look lost.
	startLimit      = 2 * time.Second
	firstStartLimit = time.Minute
	// repositoriesPerRequest keeps a request's URL short.
	repositoriesPerRequest = 32
)

// ErrOldPeers means that all the owners of some shard may be peers that cannot report their shards.
var ErrOldPeers = errors.New("too many peers run a release that does not report its shards")

// Mesh asks one peer about its shards. It is implemented by peers.Client.
type Mesh interface {
	Shards(ctx context.Context, peer peers.Peer, repositories ...string) (api.Shards, error)
}

// Follower keeps what it has read. It is not safe for concurrent use.
type Follower struct {
	mesh    Mesh
	tracker *peers.Tracker

	// names has the keys of owners.
	names        []string
	owners       map[string]*owner
	repositories map[string]*repository
	readAt       time.Time
	// limit is firstStartLimit until there has been an inventory, and then startLimit.
	limit time.Duration
}

// NewFollower returns a Follower that has read nothing.
func NewFollower(mesh Mesh, tracker *peers.Tracker) *Follower {
	return &Follower{mesh: mesh, tracker: tracker, repositories: map[string]*repository{}, limit: firstStartLimit}
}

// Read asks the peers that are due, and returns all that is known. unfinished means that another read should follow soon.
func (f *Follower) Read(ctx context.Context, demands []usage.Demand) (_ *peers.Inventory, unfinished bool, _ error) {
	now := time.Now()
	f.updateOwners(now)
	f.updateDemands(demands, now)
	f.chooseSources(now)
	due := f.due(now)
	f.readAt = now
	allAsked := forEach(ctx, f.limit, due, func(o *owner) { o.list(ctx, f.mesh, len(f.owners)) })
	meshSize, err := f.outcome(due, now)
	if err != nil {
		return nil, false, err
	}
	f.chooseSources(now)
	f.readImages(ctx, now)
	inventory, upToDate := f.inventory(now)
	inventory.Peers = meshSize
	f.limit = startLimit
	return inventory, !allAsked || !upToDate, ctx.Err()
}

// updateOwners makes the owners match the ready peers. What a peer said before a restart is forgotten.
func (f *Follower) updateOwners(now time.Time) {
	ready := f.tracker.Ready()
	owners := make(map[string]*owner, len(ready))
	f.names = f.names[:0]
	for _, peer := range ready {
		known := f.owners[peer.Node]
		if known == nil || known.peer.Pod != peer.Pod || known.peer.IP != peer.IP || !known.peer.Since.Equal(peer.Since) {
			known = &owner{peer: peer}
		}
		owners[peer.Node] = known
		f.names = append(f.names, peer.Node)
	}
	left := func(holder string) bool { return f.owners[holder] != nil && owners[holder] == nil }
	for _, r := range f.repositories {
		if slices.ContainsFunc(r.images, func(image api.Image) bool { return slices.ContainsFunc(image.Holders, left) }) {
			r.changedAt = now
		}
	}
	f.owners = owners
}

func (f *Follower) repository(name string) *repository {
	if f.repositories[name] == nil {
		f.repositories[name] = &repository{name: name}
	}
	return f.repositories[name]
}

func (f *Follower) updateDemands(demands []usage.Demand, now time.Time) {
	sums := sumByRepository(demands)
	for name := range sums {
		f.repository(name)
	}
	for name, r := range f.repositories {
		if r.demands != sums[name] && !f.readAt.IsZero() {
			r.changedAt = now
		}
		r.demands = sums[name]
	}
}

// chooseSources gives each repository the best of the owners that list it.
func (f *Follower) chooseSources(now time.Time) {
	best := map[string]*owner{}
	for _, o := range f.owners {
		for name := range o.shards {
			if best[name] == nil || o.betterFor(name, best[name]) {
				best[name] = o
			}
		}
	}
	for name := range best {
		f.repository(name)
	}
	for name, r := range f.repositories {
		// What the next best owner said may be minutes old.
		if r.source != nil && r.source != best[name] {
			r.changedAt = now
		}
		r.source = best[name]
	}
}

// reliable reports whether a shard that the peer owns and does not list can be taken to have no images.
func (f *Follower) reliable(o *owner) bool {
	return o.state == settled || o.state == catchingUp && len(f.owners) <= api.ShardOwners
}

// likelyOwners returns a repository's shard owners up to the first reliable one, as far as the ready pods tell.
func (f *Follower) likelyOwners(repository string) []*owner {
	var likely []*owner
	for _, name := range rank.First(repository, f.names, api.ShardOwners) {
		likely = append(likely, f.owners[name])
		if f.reliable(f.owners[name]) {
			break
		}
	}
	return likely
}

// due returns the peers to ask, the most urgent first.
func (f *Follower) due(now time.Time) []*owner {
	var due []*owner
	chosen := map[*owner]bool{}
	choose := func(owners ...*owner) {
		for _, o := range owners {
			if !chosen[o] && (o.state != silent || o.isDue(now)) {
				chosen[o] = true
				due = append(due, o)
			}
		}
	}
	lastChangedFirst := func(a, b *repository) int { return b.changedAt.Compare(a.changedAt) }
	for _, r := range slices.SortedFunc(maps.Values(f.repositories), lastChangedFirst) {
		if r.source != nil && r.isDue(r.source.askedAt, now) {
			choose(r.source)
		}
		if (r.source == nil || !f.reliable(r.source)) && r.isDue(r.searchedAt, now) {
			r.searchedAt = now
			choose(f.likelyOwners(r.name)...)
		}
	}
	share := min(now.Sub(f.readAt), maxAge).Seconds() / passTime.Seconds()
	step := max(minPassStep, int(share*float64(len(f.owners)))+1)
	longestAgoFirst := func(a, b *owner) int { return a.askedAt.Compare(b.askedAt) }
	for i, o := range slices.SortedFunc(maps.Values(f.owners), longestAgoFirst) {
		if i < step || o.isDue(now) {
			choose(o)
		}
	}
	return due
}

// outcome returns the size of the mesh according to the peers that have answered since now, or why there is no inventory to be had.
func (f *Follower) outcome(due []*owner, now time.Time) (meshSize int, _ error) {
	answered := false
	for _, o := range due {
		if o.answeredSince(now) {
			answered = true
			meshSize = max(meshSize, o.meshSize)
		}
	}
	old := 0
	failure := peers.ErrNoPeerReady
	for _, o := range f.owners {
		if o.state == unable {
			old++
		} else if o.failure != nil {
			failure = o.failure
		}
	}
	switch {
	case old >= api.ShardOwners || old > 0 && !answered:
		return 0, ErrOldPeers
	case !answered:
		return 0, fmt.Errorf("reading the shards: %w", failure)
	}
	return meshSize, nil
}

// readImages reads the repositories whose source lists another version.
func (f *Follower) readImages(ctx context.Context, now time.Time) {
	outdated := map[*owner][]*repository{}
	for _, r := range f.repositories {
		if r.source != nil && r.source.shards[r.name].Version != r.version {
			outdated[r.source] = append(outdated[r.source], r)
		}
	}
	forEach(ctx, f.limit, slices.Collect(maps.Keys(outdated)), func(o *owner) {
		for batch := range slices.Chunk(outdated[o], repositoriesPerRequest) {
			if o.state != silent {
				o.read(ctx, f.mesh, batch, now)
			}
		}
	})
}

// inventory also drops the images of the repositories that a reliable owner no longer lists.
func (f *Follower) inventory(now time.Time) (_ *peers.Inventory, upToDate bool) {
	var images []api.Image
	upToDate = true
	unread := false
	confirms := func(o *owner) bool { return f.reliable(o) && o.answeredSince(now) }
	for _, name := range slices.Sorted(maps.Keys(f.repositories)) {
		r := f.repositories[name]
		if r.source == nil && r.version != "" && slices.ContainsFunc(f.likelyOwners(name), confirms) {
			r.version = ""
			r.images = nil
		}
		if r.source == nil && r.version == "" && r.demands == 0 {
			delete(f.repositories, name)
			continue
		}
		if r.source != nil {
			unread = unread || r.version == ""
			upToDate = upToDate && r.version == r.source.shards[name].Version && !r.source.askedAt.Before(r.changedAt)
		} else if r.version != "" {
			upToDate = upToDate && !r.searchedAt.Before(r.changedAt)
		}
		for _, image := range r.images {
			images = append(images, f.withoutVanished(image, now))
		}
	}
	inventory := peers.NewInventory(api.Images{Images: images}, api.Status{})
	inventory.Partial = unread || f.mayMissShards()
	return inventory, upToDate
}

// withoutVanished leaves out the holders that have just stopped answering, so that their loss shows before gossip has settled it.
func (f *Follower) withoutVanished(image api.Image, now time.Time) api.Image {
	vanished := func(holder string) bool { return f.owners[holder] != nil && f.owners[holder].mayHaveVanished(now) }
	if !slices.ContainsFunc(image.Holders, vanished) {
		return image
	}
	holders := slices.DeleteFunc(slices.Clone(image.Holders), vanished)
	image.HolderCount = image.Replicas() - len(image.Holders) + len(holders)
	image.Holders = holders
	return image
}

// mayMissShards reports whether so many peers are unreliable that some shard may have no other owner.
// With a tenth of them, that is one shard in 100,000.
func (f *Follower) mayMissShards() bool {
	unreliable := 0
	for _, o := range f.owners {
		if !f.reliable(o) {
			unreliable++
		}
	}
	return unreliable >= max(min(api.ShardOwners, len(f.owners)), len(f.owners)/10)
}
