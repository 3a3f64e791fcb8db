package fetch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// download stores one item for all its readers, local and remote. It outlives them:
// the image is to be kept whether or not the runtime stays.
type download struct {
	want Request
	feed *feed
	// created is closed once writer is set, or err.
	created chan struct{}
	writer  *store.Writer
	resumed int64
	// done is closed once err is final.
	done chan struct{}
	err  error

	mu       sync.Mutex
	ticket   wave.Ticket
	rooted   bool // it has no parent to form a cycle with
	placed   chan struct{}
	children map[*child]struct{}
}

type child struct {
	ticket wave.Ticket
	cut    context.CancelFunc
}

// join returns the item's download, starting it if there is none. own is whether this call did.
func (f *Fetcher) join(ctx context.Context, want Request) (_ *download, own bool, err error) {
	f.mu.Lock()
	d := f.downloads[want.key()]
	switch own = d == nil; {
	case f.ctx.Err() != nil:
		err = ErrStopped
	case own && len(f.downloads) >= maxDownloads:
		err = ErrTooManyDownloads
	case own:
		d = &download{want: want, created: make(chan struct{}), done: make(chan struct{}), placed: make(chan struct{}), children: map[*child]struct{}{}}
		d.feed = f.newFeed(f.ctx, want, d)
		f.downloads[want.key()] = d
		f.workers.Go(func() { f.run(d) })
	}
	f.mu.Unlock()
	if err != nil {
		return nil, true, err
	}
	if !want.Background {
		d.feed.hurry()
	}
	select {
	case <-d.created:
		return d, own, nil
	case <-ctx.Done():
		return nil, true, context.Cause(ctx)
	}
}

func (f *Fetcher) run(d *download) {
	d.writer, d.err = f.create(f.ctx, d.want)
	if d.err == nil {
		d.resumed = d.writer.Offset()
		close(d.created)
		d.err = f.fill(d)
	}
	d.feed.close()
	if errors.Is(d.err, store.ErrDisk) {
		f.Quota.WriteFailed(d.err)
	}
	f.mu.Lock()
	delete(f.downloads, d.want.key())
	f.mu.Unlock()
	close(d.done)
	if d.writer == nil {
		close(d.created)
	}
}

// create asks the registry before other images make way for a blob that may not exist.
func (f *Fetcher) create(ctx context.Context, want Request) (*store.Writer, error) {
	want.Exists = want.Item.Verified || want.Item.IsManifest()
	writer, err := f.allocate(ctx, want)
	if errors.Is(err, store.ErrNoRoom) && !want.Exists && f.confirm(ctx, want) {
		want.Exists = true
		return f.allocate(ctx, want)
	}
	return writer, err
}

func (f *Fetcher) fill(d *download) error {
	endTurn := f.awaitTurn(d.want)
	started := time.Now()
	d.feed.offset.Store(d.resumed)
	err := d.writer.Fill(d.feed)
	if endTurn(); err != nil {
		// The coordinator hears first, so that the children we cut off are not sent back to us.
		d.feed.finish(wave.Abandoned)
		if errors.Is(err, store.ErrDisk) {
			d.writer.Discard()
			return err
		}
		d.writer.Suspend()
		return errors.Unwrap(err)
	}
	f.Log.Debug("received a blob", "digest", d.want.Item.Digest, "bytes", d.want.Item.Size, "from", d.feed.sourceNames(), "seconds", time.Since(started).Seconds())
	d.place(d.feed.currentTicket(), true)
	if err := d.writer.Commit(); err != nil {
		d.feed.finish(wave.Abandoned)
		if errors.Is(err, store.ErrMismatch) {
			return d.feed.blame(err)
		}
		return err
	}
	f.markVerified(d.want)
	// Each announcement is some twenty calls, which a rollout to every node can do without.
	if common := d.feed.finish(wave.Complete).Common; d.want.Background || !common {
		f.coordinator.Announce(d.want.key(), d.want.Item.Size)
	}
	return nil
}

// mirrorMismatch is a wrong blob in which a mirror had a part, so that another attempt will have another source.
type mirrorMismatch struct{ error }

func (m mirrorMismatch) Unwrap() error { return m.error }

func blamesMirror(err error) bool {
	_, blamed := errors.AsType[mirrorMismatch](err)
	return blamed
}

// blame names the sources of wrong bytes, and keeps the next attempt away from them.
func (fd *feed) blame(err error) error {
	fd.liars.Add(fd.want.key(), fd.parents)
	var mirrors []string
	fromRegistry := false
	for _, body := range fd.bodies {
		names, registry := body.Reject()
		mirrors, fromRegistry = append(mirrors, names...), fromRegistry || registry
	}
	sources := append(fd.sourceNames(), mirrors...)
	if len(mirrors) > 0 {
		err = mirrorMismatch{err}
		sources = slices.DeleteFunc(sources, func(name string) bool { return name == fd.want.Repo.Registry && !fromRegistry })
	}
	fd.Log.Warn("received wrong bytes", "repository", fd.want.Repo.String(), "digest", fd.want.Item.Digest, "from", sources)
	return fmt.Errorf("from %s: %w", strings.Join(sources, " and "), err)
}

// place records the download's standing in its wave, and cuts off the children that may no longer follow it.
func (d *download) place(ticket wave.Ticket, rooted bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ticket, d.rooted = ticket, rooted
	close(d.placed)
	d.placed = make(chan struct{})
	for c := range d.children {
		if !wave.MayServe(ticket, rooted, c.ticket) {
			c.cut()
		}
	}
}

// adopt accepts a child. Its request may overtake the advice that made us its parent, so it waits for that until ctx ends.
func (d *download) adopt(ctx context.Context, c *child) bool {
	for {
		d.mu.Lock()
		accepted, placed := wave.MayServe(d.ticket, d.rooted, c.ticket), d.placed
		if accepted {
			d.children[c] = struct{}{}
		}
		d.mu.Unlock()
		if accepted {
			return true
		}
		select {
		case <-placed:
		case <-d.done:
			return false
		case <-ctx.Done():
			return false
		}
	}
}

func (d *download) disown(c *child) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.children, c)
}

// flowing waits until a source has delivered. Only then may bytes be read: those
// left by an earlier attempt may have been fetched for another repository.
func (d *download) flowing(ctx context.Context) error {
	select {
	case <-d.feed.flowing.Done():
		return nil
	case <-d.done:
		return d.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
