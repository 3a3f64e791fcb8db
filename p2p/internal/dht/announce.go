package dht

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/multiformats/go-multihash"
	"golang.org/x/time/rate"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

const (
	// An announcement expires after announcementLifetime, and is repeated well before that.
	announcementLifetime = 24 * time.Hour
	repeatAfter          = announcementLifetime / 2
	retryAfter           = time.Minute
	// reviewInterval is the least time between two comparisons of the keys with the member list.
	reviewInterval = 10 * time.Second
	tickInterval   = time.Second
	maxPending     = 512
	// announcesAtOnce keeps one owner that does not answer from holding up the keys of the others.
	announcesAtOnce = 8
	// A key with enoughProviders is not repeated by its further holders, so that thousands do not call the same owners.
	enoughProviders = 8
	// In a mesh of more than smallMesh, a key that is found in Config.Held waits for up to delayPerMember
	// for each further member. If all of them have it, its owners then get a request every delayPerMember.
	smallMesh      = 32
	delayPerMember = 2 * time.Second
	// The rates are in keys a second. Repeats are slow enough to keep an idle peer quiet however much it holds.
	newRate, newBurst       = 50, 50
	repeatRate, repeatBurst = 0.4, 16
)

// Announce queues an announcement that this peer has key. If the queue overflows, the oldest keys are taken from Config.Held later.
func (d *DHT) Announce(key string) {
	d.pendingMu.Lock()
	defer d.pendingMu.Unlock()
	d.pending = append(d.pending, key)
	d.pending = d.pending[max(0, len(d.pending)-maxPending):]
	d.wake.Notify()
}

func (d *DHT) takePending() []string {
	d.pendingMu.Lock()
	defer d.pendingMu.Unlock()
	keys := d.pending
	d.pending = nil
	return keys
}

// process identifies one run of a member.
type process struct {
	id   peer.ID
	boot int64
}

// announcement is what the DHT knows of one of this peer's keys.
type announcement struct {
	point point
	// dueAt is when to send it to all owners, unless they have enough providers.
	dueAt time.Time
	// stored are the owners that have it.
	stored []process
	// others are the providers that made it needless.
	others []peer.ID
	// active means that this peer is one of the key's providers, and keeps its owners informed.
	active bool
}

// announcer is the state of Run.
type announcer struct {
	dht     *DHT
	sending sync.WaitGroup
	slots   chan struct{}

	// mu guards keys, whose values are replaced and never modified.
	mu   sync.Mutex
	keys map[string]announcement

	// repeats are the keys that needed sending at the last review.
	repeats       []string
	reviewedAt    time.Time
	reviewedEpoch uint64
}

// Run sends the queued announcements, and repeats those of Config.Held when their owners change, until ctx ends.
func (d *DHT) Run(ctx context.Context) {
	a := &announcer{dht: d, slots: make(chan struct{}, announcesAtOnce), keys: map[string]announcement{}}
	defer a.sending.Wait()
	newLimit := rate.NewLimiter(newRate, newBurst)
	repeatLimit := rate.NewLimiter(repeatRate, repeatBurst)
	joined := false
	loop.Every(ctx, tickInterval, func() <-chan struct{} {
		joined = joined || len(d.table().entries) > 1
		if !joined {
			return nil
		}
		for _, key := range slices.Backward(d.takePending()) {
			if newLimit.Wait(ctx) == nil {
				a.start(ctx, key, true)
			}
		}
		if len(a.repeats) == 0 && a.needsReview() {
			a.review()
		}
		for len(a.repeats) > 0 && repeatLimit.Allow() {
			a.start(ctx, a.repeats[0], false)
			a.repeats = a.repeats[1:]
		}
		return d.wake
	})
}

func (a *announcer) needsReview() bool {
	age := time.Since(a.reviewedAt)
	return age >= retryAfter || age >= reviewInterval && a.dht.cfg.Epoch() != a.reviewedEpoch
}

// review forgets the keys that are no longer held, and lists those that need sending. It makes no request.
func (a *announcer) review() {
	d := a.dht
	epoch := d.cfg.Epoch()
	members := d.table()
	now := time.Now()
	a.reviewedAt = now
	a.reviewedEpoch = epoch
	var held []string
	if d.cfg.Held != nil {
		held = d.cfg.Held()
	}
	held = held[:min(len(held), maxStoredKeys)]
	spread := min(time.Duration(max(len(members.entries)-smallMesh, 0))*delayPerMember, repeatAfter)
	a.mu.Lock()
	defer a.mu.Unlock()
	kept := make(map[string]announcement, len(held))
	for _, key := range held {
		k, known := a.keys[key]
		orphaned := len(k.others) > 0 && !slices.ContainsFunc(k.others, members.has)
		if !known || orphaned {
			k = announcement{point: pointOf(contentID(key).Hash()), dueAt: now.Add(rand.N(spread + 1))}
		}
		kept[key] = k
		if !now.Before(k.dueAt) || k.active && slices.ContainsFunc(members.closest(k.point, ownerCount), k.missingAt) {
			a.repeats = append(a.repeats, key)
		}
	}
	a.keys = kept
}

func (k announcement) missingAt(owner Member) bool {
	return !slices.Contains(k.stored, process{owner.ID, owner.Boot})
}

// start sends a key in the background. One that Announce was called for is sent however many providers it has.
func (a *announcer) start(ctx context.Context, key string, requested bool) {
	a.slots <- struct{}{}
	a.sending.Go(func() {
		defer func() { <-a.slots }()
		a.mu.Lock()
		k := a.keys[key]
		a.mu.Unlock()
		k = a.dht.send(ctx, key, k, requested)
		a.mu.Lock()
		defer a.mu.Unlock()
		a.keys[key] = k
	})
}

// send brings a key's owners up to date, and returns its new state.
func (d *DHT) send(ctx context.Context, key string, k announcement, requested bool) announcement {
	hash := contentID(key).Hash()
	members := d.table()
	owners := members.closest(pointOf(hash), ownerCount)
	if !time.Now().Before(k.dueAt) || !k.active {
		// The jitter keeps the holders of one rollout from repeating together.
		k = announcement{point: pointOf(hash), dueAt: time.Now().Add(repeatAfter + rand.N(repeatAfter/2))}
		if !requested {
			k.others = d.enoughOthers(ctx, members, owners, hash)
		}
		if len(k.others) > 0 {
			return k
		}
	}
	stored := make([]process, len(owners))
	var sending sync.WaitGroup
	for i, owner := range owners {
		sending.Go(func() {
			if !k.missingAt(owner) || d.cfg.Responsive(owner.ID) && d.addProvider(ctx, owner, hash) == nil {
				stored[i] = process{owner.ID, owner.Boot}
			}
		})
	}
	sending.Wait()
	k.stored = stored
	k.active = true
	return k
}

// enoughOthers returns enoughProviders live providers of a key, or none. A peer that is itself
// listed gets none, since the providers would otherwise all rely on each other and let the key expire.
func (d *DHT) enoughOthers(ctx context.Context, members *table, owners []Member, key multihash.Multihash) []peer.ID {
	at := slices.IndexFunc(owners, func(owner Member) bool { return d.cfg.Responsive(owner.ID) })
	if len(members.entries) <= enoughProviders || at < 0 {
		return nil
	}
	ids, _ := d.getProviders(ctx, owners[at], key) // without an answer, the key is announced
	ids = slices.DeleteFunc(ids, func(id peer.ID) bool { return !members.has(id) })
	if len(ids) < enoughProviders || slices.Contains(ids, d.cfg.Endpoint.Self().ID) {
		return nil
	}
	return ids[:enoughProviders]
}
