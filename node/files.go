package node

import (
	"context"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	fileInterval = time.Second
	enoughPeers  = 16
)

// savePeers saves the other peers' addresses as they change.
func (p *Peer) savePeers(ctx context.Context) {
	ticker := time.NewTicker(fileInterval)
	defer ticker.Stop()
	saved := p.dir.Peers()
	for {
		outdated := p.mesh.View().Outdated
		if known := p.mesh.KnownAddresses(); !slices.Equal(known, saved) {
			p.dir.SavePeers(known)
			saved = known
		}
		if len(saved) >= enoughPeers {
			outdated = nil // a large mesh changes all the time, and any recent list will do
		}
		select {
		case <-ctx.Done():
			return
		case <-outdated:
		case <-ticker.C:
		}
	}
}

// watchSecret applies a changed secret file. It has a loop of its own, so that a frozen data directory cannot hold up a rotation.
func (p *Peer) watchSecret(ctx context.Context) {
	ticker := time.NewTicker(fileInterval)
	defer ticker.Stop()
	lastError := "" // each error is logged once
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if err := p.reloadSecret(); err == nil {
			lastError = ""
		} else if err.Error() != lastError {
			lastError = err.Error()
			p.cfg.Log.Error("keeping the secret in use", "error", err)
		}
	}
}

func (p *Peer) reloadSecret() error {
	if p.cfg.SecretFile == "" {
		return nil
	}
	ring, err := secret.Load(p.cfg.SecretFile)
	if err != nil || ring.Equal(p.mesh.Ring()) {
		return err
	}
	if err := p.mesh.SetRing(ring); err != nil {
		return err
	}
	p.cfg.Log.Info("mesh secret changed", "accepted", ring.String())
	return nil
}
