//go:build e2e && linux

package chaos

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

// fault is one thing going wrong for a while.
type fault struct {
	kind          kind
	victim        *mesh.Peer // nil for upstream
	delay, length time.Duration
	rng           *rand.Rand
}

type kind struct {
	name string
	// play causes the fault, waits out its length and lifts it.
	play func(*world, context.Context, fault) error
}

func peerFaults() []kind {
	return append([]kind{
		{"kill", (*world).kill},
		{"restart", (*world).restart},
		{"freeze", (*world).freeze},
		{"partition", (*world).partition},
		{"full disk", (*world).fillDisk},
		{"damaged blobs", (*world).damageBlobs},
		{"damaged state", (*world).damageState},
		{"lost disk", (*world).wipe},
	}, sicknesses()...)
}

func upstreamFaults() []kind {
	var kinds []kind
	failures := map[string]testregistry.Fault{"down": testregistry.Down, "hanging": testregistry.Hang, "429": 429, "503": 503, "404": 404}
	for _, name := range slices.Sorted(maps.Keys(failures)) {
		kinds = append(kinds, kind{"upstream " + name, func(w *world, ctx context.Context, f fault) error {
			defer w.timeline.begin(failing, "upstream")()
			w.up.Fail(failures[name])
			pause(ctx, f.length)
			w.up.Fail(testregistry.Healthy)
			return nil
		}})
	}
	return kinds
}

// dealer draws faults from shuffled decks, so that a short run sees every kind.
type dealer struct {
	rng            *rand.Rand
	peer, upstream []kind
}

func (d *dealer) draw(deck *[]kind, fresh func() []kind, victim *mesh.Peer) fault {
	if len(*deck) == 0 {
		*deck = fresh()
		d.rng.Shuffle(len(*deck), func(i, j int) { (*deck)[i], (*deck)[j] = (*deck)[j], (*deck)[i] })
	}
	f := fault{
		kind: (*deck)[0], victim: victim, rng: rand.New(rand.NewPCG(d.rng.Uint64(), 0)),
		delay: between(d.rng, 0, time.Second), length: between(d.rng, time.Second, 4*time.Second),
	}
	if d.rng.IntN(8) == 0 {
		f.length *= 4 // long enough for a peer to be declared dead and replaced
	}
	*deck = (*deck)[1:]
	return f
}

func (d *dealer) round(peers []*mesh.Peer) []fault {
	var faults []fault
	for _, i := range d.rng.Perm(len(peers))[:replicas-1] {
		faults = append(faults, d.draw(&d.peer, peerFaults, peers[i]))
	}
	if d.rng.IntN(4) > 0 {
		faults = append(faults, d.draw(&d.upstream, upstreamFaults, nil))
	}
	return faults
}

func (w *world) play(ctx context.Context, round int, faults []fault) {
	var playing sync.WaitGroup
	for _, f := range faults {
		what := f.kind.name
		if f.victim != nil {
			what += " of " + f.victim.Name
		}
		w.tally.injected(f.kind.name)
		playing.Go(func() {
			pause(ctx, f.delay)
			w.t.Logf("%s round %d: %s for %v", clock(), round, what, f.length.Round(100*time.Millisecond))
			if err := f.kind.play(w, ctx, f); err != nil {
				w.violation("%s: %v", what, err)
			}
		})
	}
	playing.Wait()
}

// whileDead kills the victim, lets change at its directory, and starts it again. It owes pulls as soon as it says that it is ready.
func (w *world) whileDead(ctx context.Context, f fault, change func() error) error {
	defer w.timeline.begin(down, f.victim.Name)()
	f.victim.Kill()
	if err := change(); err != nil {
		return err
	}
	pause(ctx, f.length)
	return f.victim.Start(ctx)
}

func (w *world) kill(ctx context.Context, f fault) error {
	return w.whileDead(ctx, f, func() error { return nil })
}

func (w *world) restart(ctx context.Context, f fault) error {
	defer w.timeline.begin(down, f.victim.Name)()
	if err := f.victim.Process().Signal(syscall.SIGTERM); err != nil {
		return err
	}
	return errors.Join(f.victim.Process().Wait(time.Minute), f.victim.Start(ctx))
}

func (w *world) freeze(ctx context.Context, f fault) error {
	defer w.timeline.begin(down, f.victim.Name)()
	if err := f.victim.Freeze(); err != nil {
		return err
	}
	pause(ctx, f.length)
	return f.victim.Thaw()
}

// partition lasts until the victim has found the mesh again.
func (w *world) partition(ctx context.Context, f fault) error {
	defer w.timeline.begin(cutOff, f.victim.Name)()
	if err := w.network.Split(f.victim.Host); err != nil {
		return err
	}
	pause(ctx, f.length)
	if err := w.network.Heal(f.victim.Host); err != nil {
		return err
	}
	return w.rejoined(ctx, f.victim)
}

// rejoined waits until the peer gets responses from all those that no other fault of the round can have stopped.
func (w *world) rejoined(ctx context.Context, peer *mesh.Peer) error {
	return poll.Until(ctx, convergenceLimit, func(ctx context.Context) error {
		alive, err := peer.Alive(ctx)
		if err != nil {
			return err
		}
		listed, err := peer.API.Images(ctx)
		for _, other := range w.Except(peer) {
			heard := slices.Contains(alive, other.Name) && !slices.Contains(listed.Silent, other.Name)
			if err == nil && !heard && !w.timeline.was(time.Now(), other.Name, down, cutOff, badNetwork) {
				return fmt.Errorf("%s has not found %s again", peer, other)
			}
		}
		return err
	})
}

func (w *world) fillDisk(ctx context.Context, f fault) error {
	defer w.timeline.begin(unsound, f.victim.Name)()
	if err := w.disks[f.victim].Fill(); err != nil {
		return err
	}
	pause(ctx, f.length)
	return w.disks[f.victim].Free()
}

// wipe replaces the victim's disk. Until it has found the mesh, it knows of no replica.
func (w *world) wipe(ctx context.Context, f fault) error {
	return w.amnesia(ctx, f, func() error { return os.RemoveAll(f.victim.DataDir) })
}

func (w *world) damageState(ctx context.Context, f fault) error {
	return w.amnesia(ctx, f, func() error {
		file := pick(f.rng, []string{"records.db", "records.db", "records.db", "peers.json", "identity", "format"})
		return w.damage(f.rng, filepath.Join(f.victim.DataDir, file))
	})
}

func (w *world) amnesia(ctx context.Context, f fault, change func() error) error {
	defer w.timeline.begin(unsound, f.victim.Name)()
	defer w.timeline.begin(down, f.victim.Name)()
	if err := w.whileDead(ctx, f, change); err != nil {
		return err
	}
	return w.rejoined(ctx, f.victim)
}

// damageBlobs spoils files under a running peer, and later pulls those very images from it.
func (w *world) damageBlobs(ctx context.Context, f fault) error {
	defer w.timeline.begin(unsound, f.victim.Name)()
	held := w.catalog.where(func(e entry) bool { return slices.Contains(e.holders, f.victim.Name) })
	var spoiled []entry
	for _, i := range f.rng.Perm(len(held))[:min(len(held), 4)] {
		image := held[i]
		layer := f.victim.BlobFile(image.Layers[0])
		if err := w.damage(f.rng, pick(f.rng, []string{layer, layer, layer + ".sums", f.victim.BlobFile(image.Digest)})); err != nil {
			return err
		}
		spoiled = append(spoiled, image)
	}
	pause(ctx, f.length)
	for _, image := range spoiled {
		w.pullImage(ctx, f.victim, image, time.Now())
	}
	return nil
}

// damage deletes a file, cuts it short or flips some of its bits, in place.
func (w *world) damage(rng *rand.Rand, name string) error {
	how := pick(rng, []string{"deleting", "cutting", "flipping bits of", "flipping bits of"})
	w.t.Logf("%s %s %s", clock(), how, name)
	content, err := os.ReadFile(name)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return nil // an earlier fault took it
	case err != nil:
		return err
	case how == "deleting" || len(content) == 0:
		return os.Remove(name)
	case how == "cutting":
		return os.Truncate(name, rng.Int64N(int64(len(content))))
	}
	file, err := os.OpenFile(name, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	for range 1 + len(content)/4096 {
		at := rng.IntN(len(content))
		if _, err := file.WriteAt([]byte{content[at] ^ 1<<rng.IntN(8)}, int64(at)); err != nil {
			return err
		}
	}
	return nil
}
