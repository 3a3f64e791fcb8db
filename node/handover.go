package node

import (
	"context"
	"net"
	"net/http"
	"path/filepath"

	"github.com/kuik-mesh/kuik-mesh/node/internal/handover"
)

// peerWithSidecar is a Peer with the goroutine that runs Surroundings.Accompany for it.
type peerWithSidecar struct {
	peer        *Peer
	stopSidecar func()
}

func openWithSidecar(cfg Config, surroundings Surroundings) (peerWithSidecar, error) {
	peer, err := Open(cfg)
	if err != nil || surroundings.Accompany == nil {
		return peerWithSidecar{peer, func() {}}, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		surroundings.Accompany(ctx, peer)
	}()
	return peerWithSidecar{peer, func() {
		cancel()
		<-done
	}}, nil
}

func (p peerWithSidecar) Close() {
	p.stopSidecar()
	p.peer.Close()
}

func (p peerWithSidecar) Release() {
	p.stopSidecar()
	p.peer.Release()
}

func serveWithHandover(ctx context.Context, cfg Config, surroundings Surroundings) error {
	// A mistake that shows without the data directory should not disturb the running peer.
	if err := cfg.check(); err != nil {
		return err
	}
	return handover.Run(ctx, handover.Config[peerWithSidecar]{
		Socket: filepath.Join(cfg.DataDir, "handover.sock"), Log: cfg.Log,
		Open: func(context.Context) (peerWithSidecar, error) { return openWithSidecar(cfg, surroundings) },
		Serving: func() {
			cfg.Log.Info("serving", "name", cfg.Name, "version", cfg.Version, "pulls", cfg.Listen, "status", cfg.StatusListen, "data", cfg.DataDir)
			surroundings.Serving()
		},
		Ports: []handover.Port[peerWithSidecar]{{
			Key: "pulls " + cfg.Listen, Server: newServer(nil, cfg.Log),
			Handler: func(p peerWithSidecar) http.Handler { return p.peer.Registry() },
			Listen:  func() ([]net.Listener, error) { return listenLoopback(ctx, cfg.Listen) },
		}, {
			Key: "status " + cfg.StatusListen, Server: newServer(nil, cfg.Log),
			Handler: func(p peerWithSidecar) http.Handler { return p.peer.Status() },
			Listen: func() ([]net.Listener, error) {
				listener, err := listenStatus(ctx, cfg.StatusListen)
				return []net.Listener{listener}, err
			},
		}},
	})
}
