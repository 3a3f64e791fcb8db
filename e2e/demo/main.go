// Command demo starts real peers and a registry on loopback, pulls an image, kills
// the registry and a holder, and shows that the image is still served and is repaired.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
)

const (
	mib         = 1 << 20
	waitTimeout = time.Minute
)

type demo struct {
	*mesh.Mesh
	upstream *origin.Origin
	image    origin.Image
	// holders and killed carry over from one scene to the next.
	holders, killed []*mesh.Peer
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "\nThe demo failed:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "kuik-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	fmt.Println("Building kuik-peer. The first time, this takes a few minutes.")
	binary, err := mesh.Build(ctx, dir)
	if err != nil {
		return err
	}
	var d demo
	d.upstream, err = origin.Start(netlab.Local())
	if err != nil {
		return err
	}
	defer d.upstream.Close()
	d.Mesh, err = mesh.New(mesh.Config{
		Binary: binary, Dir: dir, Hosts: mesh.Loopback(9), Zones: []string{"a", "b", "c"},
		PlainHTTP: []string{d.upstream.Address()}, Flags: []string{"--repair-delay", "1s"},
	})
	if err != nil {
		return err
	}
	defer d.Close()

	for i, scene := range []struct {
		title string
		play  func(context.Context) error
	}{
		{"Start a registry, and nine peers in three zones", d.start},
		{"Pull a new image on two peers at once", d.rollOut},
		{"The mesh keeps a replica in each zone", d.replicate},
		{"Kill the registry, and holders until only two are left", d.kill},
		{"The mesh repairs itself", d.repair},
		{"Pull by tag on a peer that has never seen the image", d.pullAgain},
		{"Ask any peer how things are", d.status},
	} {
		fmt.Printf("\n%d. %s\n", i+1, scene.title)
		if err := scene.play(ctx); err != nil {
			return err
		}
	}
	fmt.Println("\nNo pull failed. The peers are stopped and their files removed.")
	return nil
}

func say(format string, args ...any) { fmt.Printf("   "+format+"\n", args...) }

func since(t time.Time) string { return fmt.Sprintf("%.1f s", time.Since(t).Seconds()) }

func describe(peers []*mesh.Peer) string {
	var each []string
	for _, peer := range peers {
		each = append(each, fmt.Sprintf("%s (zone %s)", peer.Name, peer.Zone))
	}
	return strings.Join(each, ", ")
}

func (d *demo) start(ctx context.Context) error {
	started := time.Now()
	d.image = d.upstream.PushNew("shop/app", "v1", 16*mib, 6*mib, 2*mib)
	say("The registry has %s/shop/app:v1, of %d MiB.", d.upstream.Address(), d.image.Size/mib)
	if err := d.Start(ctx); err != nil {
		return err
	}
	say("The peers found each other in %s.", since(started))
	return nil
}

func (d *demo) pull(ctx context.Context, peer *mesh.Peer) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	started := time.Now()
	if err := peer.Client(d.upstream.Address(), d.image.Repository).Expect(ctx, d.image.Tag, d.image.Digest); err != nil {
		return fmt.Errorf("pulling on %s: %w", peer, err)
	}
	took := since(started)
	served, err := peer.Served(ctx)
	if err != nil {
		return err
	}
	say("%s has it after %s, every digest checked: %.0f MiB from the registry, %.0f MiB from peers.",
		peer, took, float64(served.Upstream)/mib, float64(served.Peer)/mib)
	return nil
}

func (d *demo) rollOut(ctx context.Context) error {
	d.upstream.SetRate(16 * mib)
	var pulls errgroup.Group
	for _, peer := range d.Peers[:2] {
		pulls.Go(func() error { return d.pull(ctx, peer) })
	}
	if err := pulls.Wait(); err != nil {
		return err
	}
	say("The registry sent %.2f copies.", float64(d.upstream.Counts().BlobBytes)/float64(d.image.Size))
	return nil
}

func (d *demo) alive() []*mesh.Peer { return d.Except(d.killed...) }

func (d *demo) awaitEveryZone(ctx context.Context) error {
	return poll.Until(ctx, waitTimeout, func(ctx context.Context) error {
		listed, err := d.alive()[0].API.Images(ctx)
		d.holders = d.Named(mesh.Holders(listed, d.image.Digest)...)
		if err == nil && mesh.CountZones(d.holders) < 3 {
			return fmt.Errorf("the image is held only by %s", describe(d.holders))
		}
		return err
	})
}

func (d *demo) replicate(ctx context.Context) error {
	// A replica still on its way would later pass for the repair.
	for before := -1; before != len(d.holders); {
		before = len(d.holders)
		time.Sleep(time.Second)
		if err := d.awaitEveryZone(ctx); err != nil {
			return err
		}
	}
	say("Holders: %s.", describe(d.holders))
	return nil
}

func (d *demo) kill(context.Context) error {
	d.upstream.Close()
	say("The registry is gone.")
	d.killed = slices.Clone(d.holders[:len(d.holders)-2])
	for _, peer := range d.killed {
		peer.Kill()
	}
	say("Sent SIGKILL to %s.", describe(d.killed))
	return nil
}

func (d *demo) repair(ctx context.Context) error {
	started := time.Now()
	names, err := d.alive()[0].AwaitHolders(ctx, waitTimeout, d.image.Digest, 3)
	if err != nil {
		return err
	}
	d.holders = d.Named(names...)
	say("Holders after %s: %s.", since(started), describe(d.holders))
	return nil
}

func (d *demo) pullAgain(ctx context.Context) error {
	strangers := d.Except(slices.Concat(d.killed, d.holders)...)
	return d.pull(ctx, strangers[len(strangers)-1])
}

func (d *demo) status(ctx context.Context) error {
	for _, command := range []string{"images", "status"} {
		output, err := d.alive()[0].Command(ctx, command)
		if output == "" { // with peers dead, "status" exits non-zero
			return fmt.Errorf("kuik-peer %s printed nothing: %w", command, err)
		}
		fmt.Println()
		say("$ kuik-peer %s", command)
		for line := range strings.Lines(output) {
			say("%s", strings.TrimRight(line, "\n"))
		}
	}
	return nil
}
