// Package dht finds the peers that have announced a key, in a Kademlia DHT.
//
// An announcement cannot be withdrawn and may be lost, so results are only hints.
package dht

import (
	"context"
	"sync"
	"time"

	"github.com/ipfs/go-cid"
	kad "github.com/libp2p/go-libp2p-kad-dht"
	pb "github.com/libp2p/go-libp2p-kad-dht/pb"
	"github.com/libp2p/go-libp2p-kad-dht/records"
	"github.com/libp2p/go-libp2p/core/host"
	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/multiformats/go-multihash"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

const (
	// bucketSize is also how many peers store each announcement. A small one keeps announcing cheap.
	bucketSize = 8
	// An announcement expires after announcementLifetime, and is repeated well before that.
	announcementLifetime = 24 * time.Hour
	repeatAfter          = announcementLifetime / 2
	announceTimeout      = 3 * time.Second
	announceInterval     = 500 * time.Millisecond
	announcesAtOnce      = 4
	maxPending           = 512
	// The rates are in announcements a second. Repeats are slow enough to keep an idle peer quiet however much it holds.
	newRate, newBurst       = 50, 50
	repeatRate, repeatBurst = 0.4, 16
)

// Config is what the DHT needs from its peer.
type Config struct {
	Host host.Host
	// Responsive reports whether a peer is a member that can be expected to respond promptly.
	Responsive func(peer.ID) bool
	// Epoch changes when members come, go or restart.
	Epoch func() uint64
	// Held, which may be nil, lists all the keys that this peer has, newest first.
	Held func() []string
	// OnRequest, which may be nil, is called with the name of each request that this peer serves.
	OnRequest func(name string)
}

// DHT is one peer's part of the table. It is safe for concurrent use.
type DHT struct {
	cfg  Config
	kad  *kad.IpfsDHT
	wake loop.Signal

	mu      sync.Mutex
	pending []string // keys that have yet to be announced, with the newest last
}

// New serves the DHT's protocol on the host. Nothing is announced until Run.
func New(cfg Config) (*DHT, error) {
	table, err := kad.New(cfg.Host,
		kad.Mode(kad.ModeServer), kad.ProtocolPrefix("/kuik-mesh"), kad.BucketSize(bucketSize), kad.DisableValues(),
		kad.ProviderDatastore(newProviderStore()), kad.ProviderManagerOpts(records.ProvideValidity(announcementLifetime)),
		// A lookup would otherwise wait for peers that are known to be gone or hung.
		kad.QueryFilter(func(_ any, candidate peer.AddrInfo) bool { return cfg.Responsive(candidate.ID) }),
		kad.OnRequestHook(func(_ context.Context, _ p2pnet.Stream, request *pb.Message) {
			if name, known := pb.Message_MessageType_name[int32(request.GetType())]; known && cfg.OnRequest != nil {
				cfg.OnRequest("dht." + name)
			}
		}),
	)
	if err != nil {
		return nil, err
	}
	return &DHT{cfg: cfg, kad: table, wake: loop.NewSignal()}, nil
}

// Close stops the DHT's background work.
func (d *DHT) Close() error { return d.kad.Close() }

// SyncMembers removes unresponsive peers from the routing table, and adds the responsive ones that are connected.
func (d *DHT) SyncMembers() {
	table := d.kad.RoutingTable()
	for _, id := range table.ListPeers() {
		if !d.cfg.Responsive(id) {
			table.RemovePeer(id)
		}
	}
	for _, id := range d.cfg.Host.Network().Peers() {
		if d.cfg.Responsive(id) {
			_, _ = table.TryAddPeer(id, true, false) // it fails if the bucket is full, which does no harm
		}
	}
}

func contentID(key string) cid.Cid {
	sum, _ := multihash.Sum([]byte(key), multihash.SHA2_256, -1) // SHA-256 is always available
	return cid.NewCidV1(cid.Raw, sum)
}

// Find calls found for each peer that has announced key, until found returns false, the lookup ends or ctx ends.
func (d *DHT) Find(ctx context.Context, key string, found func(peer.ID) (more bool)) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// The count is unlimited, because stale announcements would otherwise end the lookup.
	providers := d.kad.FindProvidersAsync(ctx, contentID(key), 0)
	for {
		select {
		case provider, open := <-providers:
			if !open || !found(provider.ID) {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

// Announce queues an announcement that this peer has key. If the queue overflows, the oldest keys wait for the next repeat.
func (d *DHT) Announce(key string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pending = append(d.pending, key)
	d.pending = d.pending[max(0, len(d.pending)-maxPending):]
	d.wake.Notify()
}

func (d *DHT) popPending() (string, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.pending) == 0 {
		return "", false
	}
	key := d.pending[len(d.pending)-1]
	d.pending = d.pending[:len(d.pending)-1]
	return key, true
}

// Run sends the queued announcements and repeats those of Config.Held, until ctx ends.
func (d *DHT) Run(ctx context.Context) {
	var announcing errgroup.Group
	announcing.SetLimit(announcesAtOnce)
	defer func() { _ = announcing.Wait() }()
	announce := func(key string) {
		announcing.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, announceTimeout)
			defer cancel()
			_ = d.kad.Provide(ctx, contentID(key), true) // the result does not say whether any peer stored it
			return nil
		})
	}
	newLimit := rate.NewLimiter(newRate, newBurst)
	repeatLimit := rate.NewLimiter(repeatRate, repeatBurst)
	var repeats []string
	var listedAt time.Time
	var listedEpoch uint64
	loop.Every(ctx, announceInterval, func() <-chan struct{} {
		if d.kad.RoutingTable().Size() == 0 {
			return nil
		}
		for {
			key, ok := d.popPending()
			if !ok || newLimit.Wait(ctx) != nil {
				break
			}
			announce(key)
		}
		// Announcements are kept in other peers' memory, so a change of members may have lost some.
		epoch := d.cfg.Epoch()
		if len(repeats) == 0 && d.cfg.Held != nil && (epoch != listedEpoch || time.Since(listedAt) > repeatAfter) {
			repeats = d.cfg.Held()
			listedAt = time.Now()
			listedEpoch = epoch
		}
		for len(repeats) > 0 && repeatLimit.Allow() {
			announce(repeats[0])
			repeats = repeats[1:]
		}
		return d.wake
	})
}
