// Package handover lets a new process replace a running peer without refusing
// or breaking a request.
//
// The new process (the successor) connects to the old one on a Unix socket. The old one stops
// accepting, releases the data directory and sends its listeners; connections queue in the
// kernel meanwhile. It then finishes its responses and becomes a standby: if the successor
// exits first, for whatever reason, the standby serves again.
//
// A term is one period during which a process has the Service open.
package handover

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

const (
	// stepTimeout is how long the other process may take to release the data directory, or to open it.
	stepTimeout = time.Minute
	retryPause  = 200 * time.Millisecond
	// The shutdown timeouts bound the wait for unfinished responses at exit.
	// A process that has been replaced blocks no other, so it can wait much longer.
	replacedShutdownTimeout = 5 * time.Minute
	shutdownTimeout         = 20 * time.Second
)

// Service is the part of a peer that only one process can have open at a time.
type Service interface {
	// Release stops the service so that another process can continue it. Close stops it permanently.
	Release()
	Close()
}

// Port is a set of listeners with one handler.
type Port[S Service] struct {
	// Key identifies the listeners. A successor inherits those of the port that has the same Key.
	Key     string
	Listen  func() ([]net.Listener, error)
	Handler func(S) http.Handler
	// Server carries the port's limits and timeouts. Run sets its Handler and ConnState.
	Server *http.Server
}

// Config describes a process.
type Config[S Service] struct {
	// Socket is the path of the Unix socket on which the serving process accepts a successor.
	Socket string
	Ports  []Port[S]
	// Open must fail while another process has the Service.
	Open func(context.Context) (S, error)
	// Serving is called once, when this process first serves.
	Serving func()
	Log     *slog.Logger
}

type process[S Service] struct {
	config  Config[S]
	gates   []*gate
	fronts  []*front
	traffic traffic

	service S
	// endTerm is nil between terms.
	endTerm context.CancelFunc

	// standbys counts the processes that would take over from this one.
	standbys atomic.Int32
	// links ends when the process exits, which closes its connections to standbys.
	links   context.Context
	workers sync.WaitGroup
}

// Run serves until ctx ends, taking over from a running process if there is one.
func Run[S Service](ctx context.Context, config Config[S]) error {
	links, unlink := context.WithCancel(context.WithoutCancel(ctx))
	p := &process[S]{config: config, links: links}
	defer p.workers.Wait()
	defer unlink()
	predecessor, inherited, err := p.requestListeners(ctx)
	if err != nil {
		return fmt.Errorf("taking over from the running peer: %w; if that one hangs, stop it", err)
	}
	if predecessor != nil {
		defer predecessor.Close()
	}
	err = p.listen(inherited)
	defer func() {
		for _, port := range p.config.Ports {
			port.Server.Close()
		}
		closeAll(p.gates)
	}()
	if err != nil {
		return err
	}
	socket, err := p.beginTerm(ctx)
	if err != nil {
		return err
	}
	if predecessor != nil && send(predecessor, kindServing, nil) == nil {
		p.config.Log.Info("took over from the previous process")
		p.keepStandby(predecessor)
	}
	p.config.Serving()
	for socket != nil {
		successor := p.awaitSuccessor(ctx, socket)
		if successor == nil {
			break
		}
		p.handTo(ctx, successor)
		socket = p.regain(ctx)
	}
	p.stop(unlink)
	return nil
}

// requestListeners asks the running process to hand over, and returns the connection to it and its listeners.
// It returns nil for both when no process is running.
func (p *process[S]) requestListeners(ctx context.Context) (*net.UnixConn, []*gate, error) {
	conn, err := dial(ctx, p.config.Socket, kindTake)
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, nil, nil
	}
	if err != nil {
		return nil, nil, err
	}
	_, inherited, err := receive(ctx, conn, stepTimeout)
	if err != nil {
		conn.Close()
		return nil, nil, err
	}
	return conn, inherited, nil
}

// listen starts the servers on inherited or new listeners, which stay paused. It closes unused inherited ones.
func (p *process[S]) listen(inherited []*gate) error {
	defer func() {
		closeAll(slices.DeleteFunc(inherited, func(g *gate) bool { return slices.Contains(p.gates, g) }))
	}()
	for _, port := range p.config.Ports {
		gates := slices.DeleteFunc(slices.Clone(inherited), func(g *gate) bool { return g.key != port.Key })
		if len(gates) == 0 {
			listeners, err := port.Listen()
			if err != nil {
				return err
			}
			for _, listener := range listeners {
				gates = append(gates, newGate(port.Key, listener.(*net.TCPListener)))
			}
		}
		front := newFront()
		port.Server.Handler = front
		port.Server.ConnState = p.traffic.record
		p.gates = append(p.gates, gates...)
		p.fronts = append(p.fronts, front)
		for _, g := range gates {
			p.workers.Go(func() {
				if err := port.Server.Serve(g); !errors.Is(err, http.ErrServerClosed) {
					p.config.Log.Error("no longer accepting connections", "address", g.Addr(), "error", err)
				}
			})
		}
	}
	return nil
}

// beginTerm opens the Service and starts accepting. It returns the socket to which a successor will connect.
func (p *process[S]) beginTerm(ctx context.Context) (*net.UnixListener, error) {
	service, err := p.config.Open(ctx)
	if err != nil {
		return nil, err
	}
	// A crash may have left a socket file. No other process can be using it, because this one has the Service.
	_ = os.Remove(p.config.Socket)
	socket, err := net.ListenUnix(network, &net.UnixAddr{Net: network, Name: p.config.Socket})
	if err == nil {
		err = os.Chmod(p.config.Socket, 0o600)
		if err != nil {
			socket.Close()
		}
	}
	if err != nil {
		service.Release()
		return nil, fmt.Errorf("making the handover socket: %w; its path can have about 100 characters", err)
	}
	over, endTerm := context.WithCancel(p.links)
	p.service = service
	p.endTerm = endTerm
	for i, port := range p.config.Ports {
		p.fronts[i].term.Store(&term{handler: port.Handler(service), over: over})
	}
	for _, g := range p.gates {
		g.set(true)
	}
	return socket, nil
}

// release ends the term without leaving the mesh, so that another process can open the Service.
func (p *process[S]) release() {
	for _, g := range p.gates {
		g.set(false)
	}
	p.endTerm()
	for _, front := range p.fronts {
		front.term.Store(nil)
	}
	var none S
	service := p.service
	p.service = none
	p.endTerm = nil
	service.Release()
}

// awaitSuccessor returns the connection of the next process that asks to take over, or nil when ctx ends.
// In both cases it closes socket.
func (p *process[S]) awaitSuccessor(ctx context.Context, socket *net.UnixListener) *net.UnixConn {
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Unix(1, 0)) })()
	for ctx.Err() == nil {
		conn, err := socket.AcceptUnix()
		if err != nil {
			loop.Sleep(ctx, retryPause)
			continue
		}
		asked, unexpected, _ := receive(ctx, conn, sendTimeout)
		closeAll(unexpected)
		switch asked {
		case kindTake:
			return conn
		case kindWait:
			p.keepStandby(conn)
		default:
			conn.Close()
		}
	}
	return nil
}

// keepStandby counts the process on conn as a standby until it exits.
func (p *process[S]) keepStandby(conn *net.UnixConn) {
	p.standbys.Add(1)
	p.workers.Go(func() {
		defer p.standbys.Add(-1)
		awaitExit(p.links, conn)
	})
}

// awaitExit returns when the process on conn exits or ctx ends.
func awaitExit(ctx context.Context, conn *net.UnixConn) {
	defer conn.Close()
	for {
		_, unexpected, err := receive(ctx, conn, 0)
		closeAll(unexpected)
		if err != nil {
			return
		}
	}
}

// handTo ends the term and sends the listeners to successor. It returns when the successor fails or exits, or ctx ends.
func (p *process[S]) handTo(ctx context.Context, successor *net.UnixConn) {
	defer successor.Close()
	p.config.Log.Info("handing over to a new process")
	p.release()
	if send(successor, kindOffer, p.gates) != nil {
		return
	}
	if reply, _, _ := receive(ctx, successor, stepTimeout); reply == kindServing {
		awaitExit(ctx, successor)
	}
}

// regain starts a new term as soon as no other process has one. It returns nil when ctx ends.
func (p *process[S]) regain(ctx context.Context) *net.UnixListener {
	for reported := false; ctx.Err() == nil; {
		// The successor may itself have been replaced. In that case, stand by for the process that serves now.
		if serving, err := dial(ctx, p.config.Socket, kindWait); err == nil {
			awaitExit(ctx, serving)
			continue
		}
		socket, err := p.beginTerm(ctx)
		if err == nil {
			p.config.Log.Warn("the new process has ended, so this one serves again")
			return socket
		}
		if !reported {
			p.config.Log.Warn("cannot take over again yet", "error", err)
			reported = true
		}
		loop.Sleep(ctx, retryPause)
	}
	return nil
}

// stop finishes the responses under way. It closes the Service, and so leaves the mesh, only if no standby will take over.
func (p *process[S]) stop(unlink context.CancelFunc) {
	if p.endTerm != nil && p.standbys.Load() > 0 {
		p.release()
	}
	timeout := shutdownTimeout
	if p.endTerm == nil {
		timeout = replacedShutdownTimeout
		unlink()
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if p.endTerm == nil {
		p.traffic.awaitIdle(ctx)
	}
	var servers sync.WaitGroup
	for _, port := range p.config.Ports {
		servers.Go(func() { _ = port.Server.Shutdown(ctx) }) // Run closes the connections that remain
	}
	servers.Wait()
	if p.endTerm != nil {
		p.endTerm()
		p.service.Close()
	}
}
