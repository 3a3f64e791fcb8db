//go:build e2e && linux

package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
)

const (
	rolloutLayer = 300 << 10
	// A layer of slowLayer bytes takes longer than slack to cross a link of slowLink Mbit/s.
	slowLink  = 2
	slowLayer = 2 << 20
	// lead is how much earlier than the others the victim asks, so that it gets the lease.
	lead = 100 * time.Millisecond
)

// sicknesses are the faults that leave a peer running and in the mesh.
func sicknesses() []kind {
	return []kind{
		{"frozen disk", (*world).freezeDisk},
		{"slow disk", (*world).slowDisk},
		{"firewall on the blob port", (*world).firewallBlobPort},
		{"firewall on inbound connections", (*world).firewallInbound},
		{"firewall on outbound blob connections", (*world).firewallOutbound},
		{"lost route to upstream", (*world).loseRoute},
		{"slow link", (*world).slowLink},
	}
}

// whileSick has the victim lead a rollout as its sickness begins, and another when the fault's length is over and upstream is well.
// It cures the victim only when the other peers have finished, so a pull that waits for the cure is late.
func (w *world) whileSick(ctx context.Context, f fault, layer int64, cure func() error) error {
	var victimsPulls sync.WaitGroup
	defer victimsPulls.Wait()
	rollOut := func() {
		// It is pulled by digest, so the mesh never learns its tag. In a moving repository, that tag would seem to go back.
		image := w.push(fmt.Sprint("rollout/app", f.rng.IntN(movingTags)), false, layer, 4<<10)
		victimsPulls.Go(func() { w.pullImage(ctx, f.victim, image, time.Now()) })
		pause(ctx, lead)
		var pulls sync.WaitGroup
		for _, peer := range w.Except(f.victim) {
			if !w.timeline.was(time.Now(), peer.Name, down, cutOff, badNetwork, noRoute) {
				pulls.Go(func() { w.pullImage(ctx, peer, image, time.Now()) })
			}
		}
		pulls.Wait()
	}
	ends := time.Now().Add(f.length)
	rollOut()
	pause(ctx, time.Until(ends))
	err := poll.Until(ctx, convergenceLimit, func(context.Context) error {
		if w.timeline.was(time.Now(), anybody, failing) {
			return errors.New("upstream is still failing")
		}
		return nil
	})
	rollOut()
	if !w.timeline.was(time.Now(), f.victim.Name, badNetwork, noRoute) {
		victimsPulls.Wait() // it owes them as promptly as the others do
	}
	return errors.Join(err, cure())
}

func (w *world) freezeDisk(ctx context.Context, f fault) error {
	defer w.timeline.begin(unsound, f.victim.Name)()
	thaw, err := w.disks[f.victim].Freeze()
	if err != nil {
		return err
	}
	return w.whileSick(ctx, f, rolloutLayer, thaw)
}

// slowDisk freezes the disk again and again, so that a write waits up to a second.
func (w *world) slowDisk(ctx context.Context, f fault) error {
	defer w.timeline.begin(unsound, f.victim.Name)()
	rng := rand.New(rand.NewPCG(f.rng.Uint64(), 0))
	sick, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan error, 1)
	go func() {
		var err error
		for err == nil && sick.Err() == nil {
			var thaw func() error
			thaw, err = w.disks[f.victim].Freeze()
			if err == nil {
				pause(sick, between(rng, 200*time.Millisecond, time.Second))
				err = thaw()
			}
		}
		ended <- err
	}()
	return w.whileSick(ctx, f, rolloutLayer, func() error {
		stop()
		return <-ended
	})
}

// firewallBlobPort is no excuse for the victim, which still reaches everybody.
func (w *world) firewallBlobPort(ctx context.Context, f fault) error {
	return w.firewall(ctx, f, rule{f.victim.Host, netlab.Filter{Port: f.victim.BlobPort()}})
}

func (w *world) firewallInbound(ctx context.Context, f fault) error {
	defer w.timeline.begin(badNetwork, f.victim.Name)()
	var rules []rule
	for port := f.victim.BlobPort() - 2; port <= f.victim.BlobPort(); port++ { // gossip, calls and blobs
		rules = append(rules, rule{f.victim.Host, netlab.Filter{Port: port}})
	}
	return errors.Join(w.firewall(ctx, f, rules...), w.rejoined(ctx, f.victim))
}

func (w *world) firewallOutbound(ctx context.Context, f fault) error {
	defer w.timeline.begin(badNetwork, f.victim.Name)()
	var rules []rule
	for _, other := range w.Except(f.victim) {
		rules = append(rules, rule{other.Host, netlab.Filter{From: f.victim.Host, Port: other.BlobPort()}})
	}
	return w.firewall(ctx, f, rules...)
}

// loseRoute either drops the packets between the victim and upstream, or fails the victim's dials at once.
func (w *world) loseRoute(ctx context.Context, f fault) error {
	defer w.timeline.begin(noRoute, f.victim.Name)()
	if f.rng.IntN(4) > 0 {
		return w.firewall(ctx, f, rule{w.upHost, netlab.Filter{From: f.victim.Host}})
	}
	undo, err := f.victim.Host.RemoveRoute(w.upHost)
	if err != nil {
		return err
	}
	return w.whileSick(ctx, f, rolloutLayer, undo)
}

func (w *world) slowLink(ctx context.Context, f fault) error {
	defer w.timeline.begin(badNetwork, f.victim.Name)()
	if err := w.network.Shape(f.victim.Host, slowLink); err != nil {
		return err
	}
	err := w.whileSick(ctx, f, slowLayer, func() error { return w.network.Unshape(f.victim.Host) })
	return errors.Join(err, w.rejoined(ctx, f.victim))
}

// rule is traffic that a host does not answer.
type rule struct {
	host   *netlab.Host
	filter netlab.Filter
}

func (w *world) firewall(ctx context.Context, f fault, rules ...rule) error {
	var undos []func() error
	undoAll := func() (err error) {
		for _, undo := range undos {
			err = errors.Join(err, undo())
		}
		return err
	}
	for _, r := range rules {
		undo, err := r.host.Ignore(r.filter)
		if err != nil {
			return errors.Join(err, undoAll())
		}
		undos = append(undos, undo)
	}
	return w.whileSick(ctx, f, rolloutLayer, undoAll)
}
