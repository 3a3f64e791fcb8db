package replica

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

// A peer renews its replica statuses, so that those of peers that never return can be recognised by their age and dropped.
const (
	statusRenewal    = 3 * 24 * time.Hour
	statusLifetime   = 7 * 24 * time.Hour
	maxStaleStatuses = 16
)

// Records is what Local needs of the metadata store.
type Records interface {
	Image(record.ImageID) *record.Image
	All(record.Kind) []record.Entry
	Write(...record.Entry)
	WriteStatus(record.Entry)
}

// Blobs is what Local needs of the blob store.
type Blobs interface {
	Has(d digest.Digest, size int64) bool
	Detach(digest.Digest) (unlink func())
}

// Local is this peer's replicas. It is safe for concurrent use.
type Local struct {
	assessor *Assessor
	members  Membership
	records  Records
	blobs    Blobs
	changes  *Changes

	// statusMu orders the writes to this peer's statuses, and keeps blobs from being removed while one is worked out.
	statusMu sync.Mutex

	usersMu sync.Mutex
	users   map[record.ImageID]int
}

// NewLocal returns a Local.
func NewLocal(assessor *Assessor, members Membership, records Records, blobs Blobs, changes *Changes) *Local {
	return &Local{assessor: assessor, members: members, records: records, blobs: blobs, changes: changes, users: map[record.ImageID]int{}}
}

// List returns the images of which this peer has any part.
func (l *Local) List() []record.Entry {
	return slices.DeleteFunc(l.records.All(record.KindImage), func(e record.Entry) bool { return !e.Image.Replica(l.members.Name()).Present })
}

// Use protects an image's local content from eviction until done is called.
func (l *Local) Use(id record.ImageID) (done func()) {
	l.usersMu.Lock()
	defer l.usersMu.Unlock()
	l.users[id]++
	return sync.OnceFunc(func() {
		l.usersMu.Lock()
		defer l.usersMu.Unlock()
		l.users[id]--
		if l.users[id] == 0 {
			delete(l.users, id)
		}
	})
}

// InUse reports whether an image is being pulled or completed here.
func (l *Local) InUse(id record.ImageID) bool {
	l.usersMu.Lock()
	defer l.usersMu.Unlock()
	return l.users[id] > 0
}

// Has reports whether all the items are stored, and verified to belong to their repository.
func (l *Local) Has(items ...record.Item) bool {
	return !slices.ContainsFunc(items, func(item record.Item) bool { return !item.Verified || !l.blobs.Has(item.Digest, item.Size) })
}

// CompletePlatforms returns the kept platforms for which this peer has all of the image.
func (l *Local) CompletePlatforms(image *record.Image) []string {
	return slices.DeleteFunc(slices.Clone(l.assessor.KeptPlatforms()), func(platform string) bool {
		items, known := image.Required(platform)
		return !known || !l.Has(items...)
	})
}

// MarkVerified records that an image's repository has an item.
func (l *Local) MarkVerified(id record.ImageID, item record.Item) {
	if image := l.records.Image(id); image != nil {
		if update := image.VerifiedUpdate(item.Digest); update != nil {
			l.records.Write(record.Entry{Repo: id.Repo, Image: update})
		}
	}
	// Even if the record knew that, the item may have just been stored, which can complete the replica.
	l.changes.Add(id)
}

// MarkPresent reports that this peer has the image, as much of it as is stored.
func (l *Local) MarkPresent(id record.ImageID) {
	l.update(id, func(status *record.ReplicaStatus) { status.Present = true })
}

// Recheck corrects this peer's status from the blob store, and reports whether the replica is less complete than the status said.
// It also trims the image's record, if that is due and falls to this peer.
func (l *Local) Recheck(id record.ImageID) (degraded bool) {
	defer l.trimIfOversized(id)
	return l.update(id, func(*record.ReplicaStatus) {})
}

// SetMigrating asks for this peer's replica to be made on another peer, or cancels that.
func (l *Local) SetMigrating(id record.ImageID, migrating bool) {
	l.update(id, func(status *record.ReplicaStatus) { status.Migrating = migrating })
}

// Remove gives up those of the images that are not in use, and returns how many. It
// deletes their blobs, and the unlisted ones given, unless another local image lists them.
func (l *Local) Remove(ids []record.ImageID, unlisted []digest.Digest) (removed int) {
	removed, unlinks := l.detach(ids, unlisted)
	// Unlinking large files is slow, and every new pull needs statusMu.
	for _, unlink := range unlinks {
		unlink()
	}
	return removed
}

func (l *Local) detach(ids []record.ImageID, unlisted []digest.Digest) (removed int, unlinks []func()) {
	l.statusMu.Lock()
	defer l.statusMu.Unlock()
	unneeded := map[digest.Digest]bool{}
	for _, d := range unlisted {
		unneeded[d] = true
	}
	for _, id := range ids {
		if image := l.records.Image(id); image != nil && !l.InUse(id) {
			l.updateLocked(id, func(status *record.ReplicaStatus) { status.Present = false })
			removed++
			for item := range image.Items() {
				unneeded[item.Digest] = true
			}
		}
	}
	for _, e := range l.List() {
		for item := range e.Image.Items() {
			delete(unneeded, item.Digest)
		}
	}
	for d := range unneeded {
		unlinks = append(unlinks, l.blobs.Detach(d)) // a blob that is being read stays, and is collected later
	}
	return removed, unlinks
}

func (l *Local) update(id record.ImageID, change func(*record.ReplicaStatus)) (degraded bool) {
	l.statusMu.Lock()
	defer l.statusMu.Unlock()
	return l.updateLocked(id, change)
}

func (l *Local) updateLocked(id record.ImageID, change func(*record.ReplicaStatus)) (degraded bool) {
	image := l.records.Image(id)
	if image == nil {
		return false
	}
	old := image.Replica(l.members.Name())
	status := old
	change(&status)
	if status.Present {
		contents := l.assessor.Contents(image)
		status.Platforms = strings.Join(l.storedMarks(image, contents), ",")
		degraded = slices.ContainsFunc(contents.Marks(), func(mark string) bool { return old.Covers(mark) && !status.Covers(mark) })
	} else {
		status = record.ReplicaStatus{Peer: old.Peer, Updated: old.Updated}
	}
	now := time.Now()
	if status == old && (!status.Present || now.Sub(old.Updated.Time()) < statusRenewal) {
		return false
	}
	status.Updated = max(old.Updated, image.OldestStatus()).Next(now)
	update := &record.Image{Root: image.Root, Replicas: []record.ReplicaStatus{status}, ReplicaCutoff: l.cutoff(image, now)}
	l.records.WriteStatus(record.Entry{Repo: id.Repo, Image: update})
	return degraded
}

// storedMarks returns those of the contents' marks that the blob store satisfies.
func (l *Local) storedMarks(image *record.Image, contents Contents) []string {
	platforms := l.CompletePlatforms(image)
	// Readers take any mark to mean that some platform is complete, so the extras are never listed alone.
	if len(platforms) == 0 || !l.Has(contents.Extras...) {
		return platforms
	}
	return withExtrasMark(platforms, contents.Extras)
}

// cutoff returns the time before which the image's statuses can be dropped, or 0 to drop none.
func (l *Local) cutoff(image *record.Image, now time.Time) record.Timestamp {
	cutoff := record.TimestampOf(now.Add(-statusLifetime))
	view := l.members.View()
	stale := 0
	for _, status := range image.Replicas {
		if status.Updated >= cutoff {
			continue
		}
		// The cutoff would also drop the status of this member, which may only be late to renew it.
		if status.Present && status.Peer != l.members.Name() && view.Member(status.Peer).Name != "" {
			return 0
		}
		stale++
	}
	// A few do no harm, and may belong to peers that are about to start.
	if stale <= maxStaleStatuses {
		return 0
	}
	return cutoff
}
