//go:build e2e && linux

package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// converge waits until the peers all know each other, the pins are in force, and every image that once had all
// its replicas has them again, intact on disk. With all set, so must every other image that was pulled.
func (w *world) converge(ctx context.Context, all bool) error {
	if err := mesh.AwaitMembers(ctx, convergenceLimit, w.Peers); err != nil {
		return err
	}
	asked := 0
	return poll.Until(ctx, convergenceLimit, func(ctx context.Context) error {
		asked++
		listed, err := w.Peers[asked%peers].API.Images(ctx)
		if err != nil {
			return err
		}
		rows := map[string]api.Image{}
		for _, row := range listed.Images {
			rows[row.Digest] = row
		}
		var short error
		for _, e := range w.catalog.where(func(entry) bool { return true }) {
			row := rows[e.Digest.String()]
			err := w.audit(e, row)
			if err == nil {
				w.catalog.update(e.serial, func(e *entry) {
					e.holders = row.Holders
					if e.settled.IsZero() {
						e.settled = time.Now()
					}
				})
			} else if !e.settled.IsZero() || all && (w.promised(e) || len(row.Holders) > 0) {
				short = fmt.Errorf("%s@%s: %w", e.Repository, e.Digest, err)
			}
		}
		return short
	})
}

// audit checks what the mesh says of an image against the holders' disks.
func (w *world) audit(e entry, row api.Image) error {
	if len(row.Holders) < replicas {
		return fmt.Errorf("its holders are %v", row.Holders)
	}
	if e.pinned && !row.Pinned {
		return errors.New("its pin is lost")
	}
	for _, holder := range w.Named(row.Holders...) {
		for _, layer := range e.Layers {
			file, err := os.Stat(holder.BlobFile(layer))
			if err == nil && !w.audited[holder.BlobFile(layer)].Equal(file.ModTime()) {
				err = holder.CheckBlob(layer)
			}
			if err != nil {
				return fmt.Errorf("%s counts as a holder, but %w", holder, err)
			}
			w.audited[holder.BlobFile(layer)] = file.ModTime()
		}
	}
	return nil
}

// promised reports whether a peer served the image and has had no damage since, which might have taken the only replica.
func (w *world) promised(e entry) bool {
	return e.servedBy != "" && !w.timeline.was(e.servedAt, e.servedBy, unsound)
}
