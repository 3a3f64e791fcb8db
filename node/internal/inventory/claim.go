package inventory

import (
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

// A peer renews its claims, so that those of peers that never return can be told from them and dropped.
const (
	claimRenewal   = 3 * 24 * time.Hour
	claimLife      = 7 * 24 * time.Hour
	maxStaleClaims = 16
)

// Claim states that this peer has the image, as much of it as the store does.
func (inv *Inventory) Claim(id ID) {
	inv.reclaim(id, func(c *record.Claim) { c.Present = true })
}

// Recheck corrects this peer's claim, if it has made one, and reports whether the copy has lost something.
func (inv *Inventory) Recheck(id ID) (lost bool) { return inv.reclaim(id, func(*record.Claim) {}) }

// Leave asks for this peer's copy to be made elsewhere, or takes that back.
func (inv *Inventory) Leave(id ID, leaving bool) {
	inv.reclaim(id, func(c *record.Claim) { c.Leaving = leaving })
}

// Release gives up those of the images that are not in use, and returns how many. It
// removes their blobs, and the given ones, unless another image here needs them.
func (inv *Inventory) Release(ids []ID, blobs []digest.Digest) (released int) {
	inv.claiming.Lock()
	defer inv.claiming.Unlock()
	going := map[digest.Digest]bool{}
	for _, d := range blobs {
		going[d] = true
	}
	for _, id := range ids {
		if image := inv.Ledger.Image(id.Repo, id.Digest); image != nil && !inv.InUse(id) {
			inv.reclaimLocked(id, func(c *record.Claim) { c.Present = false })
			released++
			for item := range image.Items() {
				going[item.Digest] = true
			}
		}
	}
	for _, e := range inv.Claimed() {
		for item := range e.Image.Items() {
			delete(going, item.Digest)
		}
	}
	for d := range going {
		inv.Store.Remove(d) // one that is being read is left as garbage
	}
	return released
}

// Claimed returns the images of which this peer has anything.
func (inv *Inventory) Claimed() []record.Entry {
	return slices.DeleteFunc(inv.Ledger.All(record.KindImage), func(e record.Entry) bool { return !e.Image.Claim(inv.Mesh.Name()).Present })
}

func (inv *Inventory) reclaim(id ID, change func(*record.Claim)) (lost bool) {
	inv.claiming.Lock()
	defer inv.claiming.Unlock()
	return inv.reclaimLocked(id, change)
}

func (inv *Inventory) reclaimLocked(id ID, change func(*record.Claim)) (lost bool) {
	image, now := inv.Ledger.Image(id.Repo, id.Digest), time.Now()
	if image == nil {
		return false
	}
	old := image.Claim(inv.Mesh.Name())
	claim := old
	if change(&claim); claim.Present {
		contents := inv.Contents(image)
		held := inv.heldMarks(image, contents)
		claim.Platforms = strings.Join(held, ",")
		lost = slices.ContainsFunc(contents.Marks(), func(mark string) bool {
			return old.Covers([]string{mark}) && !slices.Contains(held, mark)
		})
	} else {
		claim.Platforms, claim.Leaving = "", false
	}
	if claim == old && (!claim.Present || now.Sub(old.Stamp.Time()) < claimRenewal) {
		return false
	}
	claim.Stamp = max(old.Stamp, image.ClaimFloor).Next(now)
	update := &record.Image{Root: image.Root, Claims: []record.Claim{claim}, ClaimFloor: inv.floor(image, now)}
	inv.Ledger.Write(record.Entry{Repo: id.Repo, Image: update})
	if claim.Present && !old.Present {
		inv.Ledger.Announce(id.Repo)
	}
	return lost
}

// floor drops old claims, but only if none of them is by a peer that is still about.
func (inv *Inventory) floor(image *record.Image, now time.Time) record.Stamp {
	floor, view, stale := record.StampAt(now.Add(-claimLife)), inv.Mesh.View(), 0
	for _, claim := range image.Claims {
		if claim.Stamp < floor {
			if stale++; claim.Present && claim.Peer != inv.Mesh.Name() && view.Member(claim.Peer).Name != "" {
				return 0
			}
		}
	}
	// A few do no harm, and may belong to peers that are about to start.
	if stale <= maxStaleClaims {
		return 0
	}
	return floor
}
