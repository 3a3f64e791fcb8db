package fetch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/transfer"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const maxSuspects = 32

// connect finds a source: the parent that the coordinator names, else upstream, else whoever a full search turns up.
func (fd *feed) connect() error {
	for fd.source == nil {
		if fd.ctx.Err() != nil {
			return context.Cause(fd.ctx)
		}
		if time.Since(fd.lastProgress) > pacing.GiveUpAfter {
			return fmt.Errorf("no source has sent any of %s for %s", fd.want.Item.Digest, pacing.GiveUpAfter)
		}
		peer, err := fd.chooseParent()
		if err != nil {
			return err
		}
		if peer == "" {
			if err := fd.lead(); err != nil {
				return err
			}
		} else if err := fd.openPeer(peer); err != nil {
			fd.Log.Debug("cannot read from a peer", "digest", fd.want.Item.Digest, "peer", peer, "error", err)
			if !errors.Is(err, errMoved) {
				fd.shun(peer)
			}
		}
	}
	return nil
}

func (fd *feed) lead() error {
	if fd.unable != nil {
		return fd.lastResort(fd.unable)
	}
	if err := fd.openUpstream(); err != nil {
		return fd.upstreamFailed(err)
	}
	return nil
}

// upstreamFailed lets a download that inherited the lease go back into the chain: the next peer's credential may be better.
func (fd *feed) upstreamFailed(err error) error {
	if fd.download == nil || len(fd.parents) == 0 {
		return fd.lastResort(err)
	}
	fd.mu.Lock()
	defer fd.mu.Unlock()
	fd.unable, fd.ticket = err, wave.Ticket{}
	return nil
}

// chooseParent returns "" for upstream.
func (fd *feed) chooseParent() (string, error) {
	fd.mu.Lock()
	next := fd.next
	fd.next = ""
	fd.mu.Unlock()
	if next == "" && len(fd.found) > 0 {
		next, fd.found = fd.found[0], fd.found[1:]
	}
	if next != "" {
		fd.place(fd.currentTicket(), false)
		return next, nil
	}
	advice, err := fd.report(fd.ctx, wave.Seeking)
	for err == nil && advice.Wait && fd.ctx.Err() == nil && time.Since(fd.lastProgress) < pacing.GiveUpAfter {
		fd.place(advice.Ticket, false)
		time.Sleep(min(advice.Next, fd.PeerTimeout))
		advice, err = fd.report(fd.ctx, wave.Seeking)
	}
	if fd.ctx.Err() != nil {
		return "", context.Cause(fd.ctx)
	}
	if err != nil { // nobody can coordinate, which must not fail the pull
		advice = wave.Advice{Ticket: fd.currentTicket()}
	}
	fd.place(advice.Ticket, advice.Parent == "" && fd.unable == nil)
	return advice.Parent, nil
}

func (fd *feed) place(ticket wave.Ticket, rooted bool) {
	fd.mu.Lock()
	fd.ticket = ticket
	fd.mu.Unlock()
	if fd.download != nil {
		fd.download.place(ticket, rooted)
	}
}

func (fd *feed) report(ctx context.Context, state wave.State) (wave.Advice, error) {
	view := fd.Mesh.View()
	fd.mu.Lock()
	report := wave.Report{
		Peer: fd.Mesh.Name(), Zone: fd.Mesh.Zone(), State: state, Ticket: fd.ticket, Parent: fd.parent,
		Offset: fd.offset.Load(), Size: fd.want.Item.Size, Passing: fd.download == nil, Unable: fd.unable != nil, Avoid: slices.Clone(fd.avoid),
	}
	fd.mu.Unlock()
	limit := len(report.Avoid) + maxSuspects
	for _, member := range view.Members {
		if member.State != mesh.Suspect || member.Name == report.Parent || len(report.Avoid) >= limit {
			continue
		}
		// A suspect that may hold the lease gets a moment to answer again, as passing it over means a second download.
		if time.Since(member.Since) > fd.PeerTimeout/2 || slices.Contains(fd.want.Holders, member.Name) {
			report.Avoid = append(report.Avoid, member.Name)
		}
	}
	if state == wave.Seeking {
		for _, name := range rank.First(report.Peer, fd.want.Holders, pacing.MaxHints) {
			if member := view.Member(name); member.Responsive() && name != report.Peer && !slices.Contains(report.Avoid, name) {
				report.Hints = append(report.Hints, wave.Holder{Peer: name, Zone: member.Zone})
			}
		}
	}
	return fd.coordinator.Report(ctx, fd.want.key(), report)
}

func (fd *feed) begin(peer string) *source {
	s := &source{peer: peer, from: fd.offset.Load()}
	s.ctx, s.cancel = context.WithCancelCause(fd.ctx)
	fd.source = s
	fd.mu.Lock()
	fd.parent = peer
	fd.mu.Unlock()
	if fd.download != nil {
		s.helpers.Go(func() { fd.reportRegularly(s) })
	}
	return s
}

func (fd *feed) openPeer(peer string) (err error) {
	s := fd.begin(peer)
	defer func() {
		if err != nil {
			if cause := context.Cause(s.ctx); cause != nil {
				err = cause
			}
			fd.disconnect()
		}
	}()
	member, err := fd.meet(s.ctx, peer)
	if err != nil {
		return err
	}
	request := transfer.Request{
		Scope: fd.want.Repo.Registry, Digest: fd.want.Item.Digest.String(), Offset: s.from,
		Ticket: fd.currentTicket(), Background: fd.background(),
	}
	fd.blockedSince.Store(time.Now().UnixNano())
	s.helpers.Go(func() { fd.watch(s, request.Background) })
	about, body, err := fd.client.Open(s.ctx, member, request)
	fd.blockedSince.Store(0)
	if err != nil {
		return err
	}
	s.body = body
	if _, err = fd.vet(s.ctx, fd.want, about); err != nil {
		fd.unfit = append(fd.unfit, peer)
	}
	return err
}

// meet waits a little for a peer that the coordinator has heard of before gossip has told us.
func (fd *feed) meet(ctx context.Context, peer string) (mesh.Member, error) {
	ctx, cancel := context.WithTimeout(ctx, fd.PeerTimeout)
	defer cancel()
	for {
		view := fd.Mesh.View()
		if member := view.Member(peer); member.Name != "" {
			return member, nil
		}
		select {
		case <-view.Outdated:
		case <-ctx.Done():
			return mesh.Member{}, errors.New("it is not in the roster")
		}
	}
}

// openUpstream returns nil with no source if a peer turns up while upstream is silent.
func (fd *feed) openUpstream() error {
	s := fd.begin("")
	opening, opened := context.WithCancel(s.ctx)
	var hedge sync.WaitGroup
	var found []string
	if fd.searches < pacing.MaxSearches {
		hedge.Go(func() {
			select {
			case <-time.After(pacing.SearchAfter):
				if found = fd.search(opening); len(found) > 0 && opening.Err() == nil {
					s.cancel(errMoved)
				}
			case <-opening.Done():
			}
		})
	}
	body, result := fd.Registries.Open(s.ctx, fd.want.upstreamRequest(), fd.want.Item, s.from)
	opened()
	hedge.Wait()
	err := result.Err
	if err == nil {
		s.body, s.doubtful = body, !body.Evident()
		fd.bodies = append(fd.bodies, body)
		err = fd.checkUpstream(body, s.from)
	}
	if moved := errors.Is(context.Cause(s.ctx), errMoved); moved {
		fd.found, err = found, nil
		fd.searches++
	} else if err == nil {
		return nil
	}
	fd.disconnect()
	return err
}

func (fd *feed) checkUpstream(body *upstream.Body, offset int64) error {
	if body.Size >= 0 && body.Size != fd.want.Item.Size {
		return oci.Errorf(http.StatusBadGateway, "UNAVAILABLE",
			"%s sends %d bytes for %s, which should have %d", fd.want.Repo.Registry, body.Size, fd.want.Item.Digest, fd.want.Item.Size)
	}
	if fd.want.Item.IsManifest() { // manifests cannot be asked for by range
		if _, err := io.CopyN(io.Discard, body, offset); err != nil {
			return fd.upstreamError(err)
		}
	}
	return nil
}

func (fd *feed) upstreamError(err error) error {
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("%s stopped after %d of the %d bytes of %s: %w", fd.want.Repo.Registry, fd.offset.Load(), fd.want.Item.Size, fd.want.Item.Digest, err)
}
