// Package node is one peer: it serves pulls, keeps its share of the images, and
// reports on the mesh. Many can run in one process.
package node

import (
	"context"
	"crypto/hkdf"
	"crypto/sha256"
	"fmt"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/datadir"
	"github.com/kuik-mesh/kuik-mesh/node/internal/doctor"
	"github.com/kuik-mesh/kuik-mesh/node/internal/fetch"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ledger"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/pull"
	"github.com/kuik-mesh/kuik-mesh/node/internal/repair"
	"github.com/kuik-mesh/kuik-mesh/node/internal/space"
	"github.com/kuik-mesh/kuik-mesh/node/internal/status"
	"github.com/kuik-mesh/kuik-mesh/oci/endpoint"
	"github.com/kuik-mesh/kuik-mesh/oci/login"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// rememberDead is how long past the repair delay a vanished peer is still listed.
const rememberDead = time.Hour

// Peer is a running member of the mesh. It does not listen for runtimes itself; see Serve.
type Peer struct {
	cfg      Config
	metrics  *metrics.Metrics
	dir      *datadir.Dir
	store    *store.Store
	mesh     *mesh.Mesh
	ledger   *ledger.Ledger
	origin   *origin.Origin
	fetcher  *fetch.Fetcher
	space    *space.Space
	repair   *repair.Engine
	puller   *pull.Puller
	status   *status.Server
	registry http.Handler

	damaged  chan struct{}
	stop     context.CancelFunc
	workers  sync.WaitGroup
	stopping sync.Once
}

// Open takes the data folder and the mesh ports, and starts the peer. It does not wait for other peers.
func Open(cfg Config) (*Peer, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	if err := cfg.meetRuntime(); err != nil {
		return nil, err
	}
	p := &Peer{cfg: cfg, metrics: metrics.New(), damaged: make(chan struct{}, 1)}
	var ctx context.Context
	ctx, p.stop = context.WithCancel(context.Background())
	if err := p.start(ctx); err != nil {
		p.shutDown(false)
		return nil, err
	}
	return p, nil
}

func (p *Peer) start(ctx context.Context) (err error) {
	cfg := p.cfg
	var ring secret.Ring
	if cfg.SecretFile != "" {
		if ring, err = secret.Load(cfg.SecretFile); err != nil {
			return fmt.Errorf("--secret-file: %w", err)
		}
	}
	if err := p.openOrigin(); err != nil {
		return err
	}
	if p.dir, err = datadir.Open(cfg.DataDir, cfg.Log); err != nil {
		return err
	}
	if ring.Empty() {
		ring = p.dir.Secret()
	}
	disk, err := datadir.DiskOf(cfg.DataDir)
	if err == nil {
		p.store, err = store.Open(cfg.DataDir, p.noteDamage)
	}
	if err != nil {
		return fmt.Errorf("cannot use the data folder %s: %w; make it writable for this user, or choose another with --data-dir", cfg.DataDir, err)
	}
	key := p.dir.Identity()
	p.mesh, err = mesh.New(mesh.Config{
		Name: cfg.Name, Zone: cfg.Zone, Platform: platform(), Listen: cfg.MeshListen, Advertise: cfg.AdvertiseAddress, Key: key, Ring: ring,
		Seeds: p.seeds, Known: p.dir.Peers(), RememberDead: cfg.RepairDelay + rememberDead, Held: p.held, Log: cfg.Log,
		Capabilities: capability.All,
	})
	if err != nil {
		return err
	}
	// Tokens outlive a restart, since some runtimes never ask for a second one.
	tokenKey, err := hkdf.Key(sha256.New, key.Seed(), nil, "pull tokens v1", 32)
	if err != nil {
		return err
	}
	p.space = p.assemble(disk.Size, tokenKey)
	p.SetMachine(cfg.Durable, cfg.Leaving)
	p.ledger.Start(p.repair.Changed)
	if err := p.mesh.Start(); err != nil {
		return err
	}
	cfg.runtime.Survey()
	for _, loop := range []func(context.Context){p.repair.Run, p.space.Run, p.followDamage, p.followFiles, p.followVanished, p.metrics.Run, cfg.runtime.Run} {
		p.workers.Go(func() { loop(ctx) })
	}
	return nil
}

func (p *Peer) openOrigin() error {
	p.cfg.Upstream.UserAgent, p.cfg.Logins.Log = "kuik-mesh/"+p.cfg.Version, p.cfg.Log
	keychain, err := login.New(p.cfg.Logins)
	if err != nil {
		return err
	}
	p.cfg.Upstream.MirrorLogin, p.cfg.Upstream.Hosts = origin.MirrorLogin(keychain), p.cfg.runtime.HostsOf
	client, err := upstream.New(p.cfg.Upstream)
	if err != nil {
		return err
	}
	p.origin = origin.New(client, keychain, p.metrics)
	return nil
}

func (p *Peer) assemble(diskSize int64, tokenKey []byte) *space.Space {
	cfg := p.cfg
	p.ledger = ledger.Open(p.dir.Path("records.db"), p.mesh, cfg.Patience, cfg.Log)
	inv := inventory.New(inventory.Policy{Replicas: cfg.Replicas, RepairDelay: cfg.RepairDelay, Expiry: cfg.Expiry, Platforms: cfg.Platforms}, p.mesh, p.ledger, p.store)
	room := space.New(space.Config{
		Inventory: inv, Dir: cfg.DataDir, MaxSize: max(cfg.MaxSize.of(diskSize), 1), MinFree: cfg.MinFree.of(diskSize),
		Patience: cfg.Patience, Metrics: p.metrics, Log: cfg.Log,
	})
	p.fetcher = fetch.New(fetch.Config{
		Mesh: p.mesh, Store: p.store, Origin: p.origin, Metrics: p.metrics, Log: cfg.Log, Patience: cfg.Patience,
		BackgroundRate: cfg.BackgroundRate, UpstreamBackgroundRate: cfg.UpstreamBackgroundRate,
		Create: room.Create, WriteFailed: room.WriteFailed,
		Proved: func(want fetch.Want) {
			id := inventory.ID{Repo: want.Repo.String(), Digest: want.Image}
			inv.Prove(id, want.Item)
			p.repair.Review(id) // a large blob is synced long after its pull has ended
		},
	})
	p.repair = repair.New(repair.Config{
		Inventory: inv, Space: room, Fetcher: p.fetcher, Origin: p.origin, ScrubRate: cfg.ScrubRate, Metrics: p.metrics, Log: cfg.Log,
	})
	p.puller = pull.New(pull.Config{
		Inventory: inv, Origin: p.origin, Fetcher: p.fetcher, Repair: p.repair, TagTTL: cfg.TagTTL, Metrics: p.metrics, Log: cfg.Log,
		Content: cfg.runtime.ContentStore(), Asked: cfg.runtime.Asked,
	})
	examiner := doctor.New(doctor.Config{Inventory: inv, Space: room, Origin: p.origin, Endpoint: cfg.endpoint, Runtime: cfg.runtime.Checks})
	p.status = status.New(status.Config{
		Version: cfg.Version, Inventory: inv, Space: room, Repair: p.repair, Origin: p.origin, Fetcher: p.fetcher, Puller: p.puller,
		Doctor: examiner, Metrics: p.metrics, Log: cfg.Log, ExpectsPeers: len(cfg.Join) > 0, Problems: cfg.problems,
	})
	p.registry = examiner.Watch(endpoint.New(endpoint.Config{
		Backend: p.puller, TokenKey: tokenKey, KuikV1Names: cfg.KuikV1Names, MirrorTimeout: cfg.mirrorTimeout(), Log: cfg.Log,
	}))
	return room
}

// platform is that of the containers which this machine runs, which are Linux ones on a Mac too.
func platform() string { return "linux/" + runtime.GOARCH }

func (p *Peer) seeds(ctx context.Context) []string {
	if p.cfg.Seeds == nil {
		return p.cfg.Join
	}
	return slices.Concat(p.cfg.Join, p.cfg.Seeds(ctx))
}

// held lists what this peer announces: the repositories whose records it has a part in, and its blobs.
func (p *Peer) held() []string {
	var keys []string
	for _, blob := range p.store.List() {
		if wave.WorthAnnouncing(blob.Size) {
			keys = append(keys, blob.Digest.String())
		}
	}
	return append(keys, p.ledger.ClaimedRepositories()...)
}

func (p *Peer) noteDamage(d digest.Digest) {
	p.cfg.Log.Warn("dropped a damaged blob; getting it back from the mesh", "digest", d)
	p.metrics.Damaged.Inc()
	select {
	case p.damaged <- struct{}{}:
	default:
	}
}

func (p *Peer) followDamage(ctx context.Context) {
	for {
		select {
		case <-p.damaged:
			p.repair.ReviewAll()
		case <-ctx.Done():
			return
		}
	}
}

// Registry is the pull endpoint. Serve it on loopback only.
func (p *Peer) Registry() http.Handler { return p.registry }

// Status is the handler of the status port.
func (p *Peer) Status() http.Handler { return p.status }

// Peers is the roster, this peer included.
func (p *Peer) Peers() []api.Peer { return p.status.Peers() }

// MeshAddress is where others can join this peer.
func (p *Peer) MeshAddress() string { return p.mesh.Address() }

// SetZone moves the peer to another failure domain.
func (p *Peer) SetZone(zone string) error { return p.mesh.SetZone(zone) }

// Close leaves the mesh and frees the data folder and the ports. Responses that
// come from the store can still finish; those that wait for a download fail.
func (p *Peer) Close() { p.shutDown(true) }

// Release is Close without telling the others, for a peer whose successor is about to take over.
func (p *Peer) Release() { p.shutDown(false) }

func (p *Peer) shutDown(leave bool) {
	p.stopping.Do(func() {
		p.stop()
		if p.puller != nil {
			p.puller.Close()
			p.fetcher.Close()
		}
		p.workers.Wait()
		if p.mesh != nil {
			p.mesh.Close(leave)
		}
		if p.ledger != nil {
			p.ledger.Close()
		}
		if p.store != nil {
			p.store.Close()
		}
		if p.origin != nil {
			p.origin.Close()
		}
		if p.dir != nil {
			p.dir.Close()
		}
	})
}
