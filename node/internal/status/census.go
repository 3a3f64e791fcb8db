package status

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	rowsPerPage = 1000
	maxPages    = 1000
	peersAtOnce = 32
)

// A census asks every peer what it has, and each looks at its disk before it
// answers. Claims in records could be out of date; this is not.
type (
	censusRequest struct {
		After inventory.ID `cbor:"After"`
	}
	censusPage struct {
		Rows []row `cbor:"Rows"`
		// Next is where to go on, or empty at the end.
		Next inventory.ID `cbor:"Next"`
		// Sparse names the images of these rows that lack a kept platform. A row is an array, and cannot gain a field.
		Sparse []sparseImage `cbor:"Sparse,omitempty"`
	}
	sparseImage struct {
		ID               inventory.ID `cbor:"ID"`
		MissingPlatforms []string     `cbor:"MissingPlatforms"`
	}
	row struct {
		_                    struct{} `cbor:",toarray"`
		ID                   inventory.ID
		Held, Public, Missed bool
		Size                 int64
		LastUsed             record.Stamp
		Demand               record.Demand
		Manifests            []string
		Tags                 []tagHead
	}
	tagHead struct {
		Name string      `cbor:"Name"`
		Move record.Move `cbor:"Move"`
	}
)

func compareIDs(a, b inventory.ID) int {
	return cmp.Or(cmp.Compare(a.Repo, b.Repo), cmp.Compare(a.Digest, b.Digest))
}

func (s *Server) answerCensus(_ context.Context, _ mesh.Member, request censusRequest) (censusPage, error) {
	inv := s.Inventory
	images := slices.DeleteFunc(inv.Ledger.All(record.KindImage), func(e record.Entry) bool { return compareIDs(inventory.IDOf(e), request.After) <= 0 })
	slices.SortFunc(images, func(a, b record.Entry) int { return compareIDs(inventory.IDOf(a), inventory.IDOf(b)) })
	tags := map[inventory.ID][]tagHead{}
	for _, e := range inv.Ledger.All(record.KindTag) {
		id := inventory.ID{Repo: e.Repo, Digest: e.Tag.Head().Digest}
		tags[id] = append(tags[id], tagHead{e.Tag.Name, e.Tag.Head()})
	}
	var page censusPage
	for _, e := range images {
		if r, reported := s.rowOf(e); reported {
			r.Tags = tags[r.ID]
			if missing := e.Image.MissingPlatforms(inv.KeptPlatforms()); len(missing) > 0 {
				page.Sparse = append(page.Sparse, sparseImage{ID: r.ID, MissingPlatforms: missing})
			}
			if page.Rows = append(page.Rows, r); len(page.Rows) == rowsPerPage {
				page.Next = r.ID
				break
			}
		}
	}
	inv.Ledger.Save() // a copy whose record a kill could lose does not count yet
	return page, nil
}

// rowOf reports the images that this peer has and, as their keeper, those that only vanished peers had.
func (s *Server) rowOf(e record.Entry) (row, bool) {
	inv, image, view := s.Inventory, e.Image, s.Inventory.Mesh.View()
	own := image.Claim(inv.Mesh.Name()).Present
	if !own {
		claimed := slices.ContainsFunc(image.Claims, func(c record.Claim) bool { return c.Present })
		spokenFor := slices.ContainsFunc(image.Claims, func(c record.Claim) bool { return c.Present && view.Member(c.Peer).Responsive() })
		if !claimed || spokenFor || !inv.Ledger.Keeps(e.Repo) {
			return row{}, false
		}
	}
	if inv.Unwanted(e.Repo, image) {
		return row{}, false
	}
	r := row{
		ID: inventory.IDOf(e), Public: image.Visibility == record.Public, Missed: image.GoneUpstream(),
		LastUsed: image.LastUsed, Demand: inv.Ledger.Demand(e.Repo, image),
	}
	contents := inv.Contents(image)
	for _, item := range contents.Items() {
		r.Size += item.Size
	}
	r.Held = own && s.holdsReplica(r.ID, image, contents)
	for item := range image.Items() {
		if item.IsManifest() && item.Digest != image.Root.Digest {
			r.Manifests = append(r.Manifests, item.Digest.String())
		}
	}
	return r, true
}

// holdsReplica checks this peer's claim against its disk.
func (s *Server) holdsReplica(id inventory.ID, image *record.Image, contents inventory.Contents) bool {
	inv := s.Inventory
	for _, item := range contents.Items() {
		inv.Store.Check(item.Digest)
	}
	if !contents.Known || !image.Claim(inv.Mesh.Name()).Covers(contents.Platforms) || !inv.HasAll(contents.Needed) {
		return false
	}
	if inv.HasAll(contents.Extras) {
		return true
	}
	// If no peer has the extras or can get them, the image still starts on every kept platform, and must not look lost.
	return s.Repair.Failing(id) && !inv.Assess(id.Repo, image).Complete
}

type tally struct {
	mu     sync.Mutex
	images map[inventory.ID]*counted
	tags   map[[2]string]record.Move
}

func newTally() *tally {
	return &tally{images: map[inventory.ID]*counted{}, tags: map[[2]string]record.Move{}}
}

type counted struct {
	row
	holders          []string
	missingPlatforms []string
}

func (t *tally) add(peer string, page censusPage) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range page.Rows {
		c := t.images[r.ID]
		if c == nil {
			c = &counted{row: r, holders: []string{}}
			t.images[r.ID] = c
		} else if r.LastUsed > c.LastUsed {
			c.LastUsed, c.Missed = r.LastUsed, r.Missed
		}
		c.Size, c.Public, c.Demand, c.Tags = max(c.Size, r.Size), c.Public || r.Public, c.Demand.Add(r.Demand), nil
		if r.Held {
			c.holders = append(c.holders, peer)
		}
		for _, tag := range r.Tags {
			if key := [2]string{r.ID.Repo, tag.Name}; tag.Move.Compare(t.tags[key]) > 0 {
				t.tags[key] = tag.Move
			}
		}
	}
	for _, sparse := range page.Sparse {
		if c := t.images[sparse.ID]; c != nil {
			c.missingPlatforms = sparse.MissingPlatforms
		}
	}
}

func (s *Server) count(ctx context.Context, peer string, t *tally) bool {
	var request censusRequest
	for range maxPages {
		page, err := mesh.Call(ctx, s.Inventory.Mesh, peer, s.census, request)
		if err != nil {
			return false
		}
		t.add(peer, page)
		if request.After = page.Next; page.Next == (inventory.ID{}) {
			return true
		}
	}
	return false
}

func (s *Server) images(ctx context.Context) (api.Images, error) {
	t, view := newTally(), s.Inventory.Mesh.View()
	silent, err := askAll(ctx, view, func(peer string) bool { return s.count(ctx, peer, t) })
	if err != nil {
		return api.Images{}, err
	}
	staying := len(slices.DeleteFunc(slices.Clone(view.Live), func(peer string) bool { return view.Member(peer).Draining }))
	return api.Images{Images: t.list(s.Inventory.Policy, staying), Silent: silent, Missing: t.missing(s.Inventory.Ledger.All(record.KindPins))}, nil
}

func (s *Server) recentImages(ctx context.Context) (api.Images, time.Duration, error) {
	listed, err := s.images(ctx)
	return listed, imagesLife(len(s.Inventory.Mesh.View().Live), len(listed.Images)), err
}

// list has a row for each name. staying is the number of peers that take copies.
func (t *tally) list(policy inventory.Policy, staying int) []api.Image {
	names := map[inventory.ID][]string{}
	for key, move := range t.tags {
		id := inventory.ID{Repo: key[0], Digest: move.Digest}
		names[id] = append(names[id], key[0]+":"+key[1])
	}
	images := make([]api.Image, 0, len(t.images))
	for id, c := range t.images {
		if names[id] == nil {
			names[id] = []string{id.String()}
		}
		image := c.describe(policy, staying)
		for _, image.Name = range names[id] {
			images = append(images, image)
		}
	}
	slices.SortFunc(images, func(a, b api.Image) int { return cmp.Compare(a.Name, b.Name) })
	return images
}

func (c *counted) describe(policy inventory.Policy, staying int) api.Image {
	slices.Sort(c.holders)
	image := api.Image{
		Digest: c.ID.Digest.String(), Holders: c.holders, Wanted: c.Demand.Wanted(policy.Replicas), Size: c.Size,
		Pinned: c.Demand.Pinned(), PinnedBy: c.Demand.Owners, Manifests: c.Manifests, MissingPlatforms: c.missingPlatforms,
		Private: !c.Public, GoneUpstream: c.Missed, LastUsed: c.LastUsed.Time().UTC(),
	}
	if image.Wanted == record.Everywhere {
		image.Wanted = staying
	}
	if !image.Pinned {
		image.ExpiresAt = image.LastUsed.Add(policy.Expiry)
	}
	return image
}

// missing returns the pins that no counted image answers to.
func (t *tally) missing(pinSets []record.Entry) []api.MissingImage {
	known := make(map[inventory.ID]bool, len(t.images))
	for id, c := range t.images {
		known[id] = true
		for _, listed := range c.Manifests {
			known[inventory.ID{Repo: id.Repo, Digest: digest.Digest(listed)}] = true
		}
	}
	owners := map[string][]string{}
	for _, e := range pinSets {
		for _, pin := range e.Pins.Pins {
			if !known[inventory.ID{Repo: pin.Repo, Digest: cmp.Or(pin.Digest, t.tags[[2]string{pin.Repo, pin.Tag}].Digest)}] {
				owners[pin.Name()] = append(owners[pin.Name()], e.Pins.Owner)
			}
		}
	}
	var missing []api.MissingImage
	for _, name := range slices.Sorted(maps.Keys(owners)) {
		slices.Sort(owners[name])
		missing = append(missing, api.MissingImage{Name: name, PinnedBy: slices.Compact(owners[name])})
	}
	return missing
}
