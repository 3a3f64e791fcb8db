package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	headerTimeout     = 10 * time.Second
	idleTimeout       = 90 * time.Second
	maxHeaderBytes    = 64 << 10
	forwardingTimeout = 500 * time.Millisecond
	// finishTimeout is how long responses under way may take after the signal to stop.
	finishTimeout = 5 * time.Minute
)

// Surroundings is what a peer under an orchestrator needs besides its Config.
type Surroundings struct {
	// Handover takes over from a peer that runs on the same data directory, and lets a later one do the same.
	Handover bool
	// Serving, if set, is called once, when pulls are served.
	Serving func()
	// Accompany, if set, runs for as long as a Peer is open.
	Accompany func(context.Context, *Peer)
}

// Serve runs a peer with its pull endpoint and status port. When ctx ends, it
// finishes the responses under way and leaves the mesh.
func Serve(ctx context.Context, cfg Config, surroundings Surroundings) error {
	if surroundings.Serving == nil {
		surroundings.Serving = func() {}
	}
	if !strings.HasSuffix(cfg.Listen, ":0") {
		cfg.endpoint = cfg.Listen
	}
	if err := cfg.openRuntime(); err != nil {
		return err
	}
	// The peer stops being the runtime's mirror as soon as ctx ends, so that the runtime stops asking before the peer stops answering.
	defer context.AfterFunc(ctx, cfg.runtime.Withdraw)()
	defer cfg.runtime.Withdraw()
	if surroundings.Handover {
		return serveWithHandover(ctx, cfg, surroundings)
	}
	running, err := openWithSidecar(cfg, surroundings)
	if err != nil {
		return err
	}
	defer running.Close()
	peer := running.peer
	pulls, err := listenLoopback(ctx, cfg.Listen)
	if err != nil {
		return err
	}
	defer closeAll(pulls)
	status, err := listenStatus(ctx, cfg.StatusListen)
	if err != nil {
		return err
	}
	defer status.Close()

	pullServer := newServer(peer.Registry(), cfg.Log)
	statusServer := newServer(peer.Status(), cfg.Log)
	failed := make(chan error, len(pulls)+1)
	var serving sync.WaitGroup
	defer serving.Wait()
	for _, listener := range pulls {
		serving.Go(func() { failed <- pullServer.Serve(listener) })
	}
	serving.Go(func() { failed <- statusServer.Serve(status) })
	cfg.Log.Info("serving", "name", cfg.Name, "version", cfg.Version, "pulls", pulls[0].Addr().String(),
		"status", status.Addr().String(), "mesh", peer.MeshAddress(), "data", cfg.DataDir)
	surroundings.Serving()

	select {
	case <-ctx.Done():
		cfg.Log.Info("stopping once the responses under way have finished")
	case err = <-failed:
	}
	_ = statusServer.Close()
	finishing, cancel := context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
	defer cancel()
	if pullServer.Shutdown(finishing) != nil {
		_ = pullServer.Close()
	}
	return err
}

func newServer(handler http.Handler, log *slog.Logger) *http.Server {
	return &http.Server{
		Handler: handler, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
}

func closeAll(listeners []net.Listener) {
	for _, listener := range listeners {
		_ = listener.Close()
	}
}

func listenStatus(ctx context.Context, address string) (net.Listener, error) {
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w; stop what uses it, or give another HOST:PORT with --status-listen", address, err)
	}
	return listener, nil
}

// listenLoopback takes "localhost" to mean both loopback addresses, since runtimes differ in which they try.
func listenLoopback(ctx context.Context, address string) ([]net.Listener, error) {
	host, port, err := net.SplitHostPort(address)
	if ip, ipErr := netip.ParseAddr(host); err != nil || host != "localhost" && (ipErr != nil || !ip.IsLoopback()) {
		return nil, fmt.Errorf("--listen %q is not a loopback HOST:PORT, and the pull endpoint carries credentials in the clear; try localhost:7439",
			address)
	}
	hosts := []string{host}
	if host == "localhost" {
		hosts = []string{"127.0.0.1", "::1"}
	}
	var listeners []net.Listener
	for i, host := range hosts {
		listener, err := listenUnlessForwarded(ctx, net.JoinHostPort(host, port))
		if err != nil && i > 0 && !errors.Is(err, syscall.EADDRINUSE) {
			break // this host has no IPv6
		}
		if err != nil {
			closeAll(listeners)
			return nil, fmt.Errorf("cannot listen on %s: %w; stop what uses it, such as the proxy of kube-image-keeper v1, or give another port with --listen",
				address, err)
		}
		listeners = append(listeners, listener)
		_, port, _ = net.SplitHostPort(listener.Addr().String())
	}
	return listeners, nil
}

// listenUnlessForwarded also fails for a port that is forwarded elsewhere, as a pod's hostPort is.
// Such a port can be bound, and would never see a pull.
func listenUnlessForwarded(ctx context.Context, address string) (net.Listener, error) {
	forwarded, dialErr := (&net.Dialer{Timeout: forwardingTimeout}).DialContext(ctx, "tcp", address)
	if dialErr == nil {
		defer forwarded.Close()
	}
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", address)
	if err == nil && dialErr == nil {
		_ = listener.Close()
		return nil, fmt.Errorf("%w: connections to it are forwarded elsewhere, as to a pod with this hostPort", syscall.EADDRINUSE)
	}
	return listener, err
}
