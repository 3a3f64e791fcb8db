package pull

import (
	"context"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/access"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ledger"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/tags"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/endpoint"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// found is a manifest, and the image that it belongs to.
type found struct {
	image *record.Image
	item  record.Item
	// body is nil until it has been read, and source is where it came from.
	body   []byte
	source metrics.Source
}

func (f found) manifest() endpoint.Manifest {
	return endpoint.Manifest{Digest: f.item.Digest, MediaType: f.item.MediaType, Size: f.item.Size, Body: f.body}
}

// Manifest implements endpoint.Backend.
func (p *Puller) Manifest(ctx context.Context, caller endpoint.Caller, name ref.Image, headOnly bool) (endpoint.Manifest, error) {
	f, pull, err := p.open(ctx, caller, name)
	if err != nil {
		// A runtime that has the content needs no more than this, and upstream did say it.
		if headOnly && f.item.Digest != "" && access.Classify(oci.StatusOf(err)) == access.Outage {
			return f.manifest(), nil
		}
		return endpoint.Manifest{}, err
	}
	defer pull.leave()
	if f.body == nil && !headOnly {
		f.body, err = p.read(ctx, name.Repository, f, pull.logins, pull.count)
	} else if !headOnly {
		pull.count(f.source, len(f.body))
	}
	return f.manifest(), err
}

// Fetch brings an image into the mesh with a lent credential, which may be empty, and returns once there is a whole copy.
// The answer is confirmed if upstream gave it, now or within the tag's lifetime.
func (p *Puller) Fetch(ctx context.Context, name ref.Image, credential oci.Credential) (_ digest.Digest, confirmed bool, _ error) {
	if name.Digest != "" {
		name.Tag = ""
	} else {
		name.Tag = name.Reference()
	}
	f, pull, err := p.open(ctx, endpoint.Caller{Credential: credential}, name)
	if err != nil {
		return "", false, err
	}
	defer pull.leave()
	confirmed = pull.by == byUpstream || p.fresh(name, f)
	if pull.by == byUpstream {
		p.noteAcceptance(ctx, name, f.image, pull.logins[0]) // a pull would not wait for this
	}
	defer p.Inventory.Ledger.Save()
	return f.item.Digest, confirmed, p.Repair.Await(ctx, pull.id, pull.logins)
}

// open finds a manifest that the caller may read, and enters the pull that it is part of.
func (p *Puller) open(ctx context.Context, caller endpoint.Caller, name ref.Image) (found, *pull, error) {
	repo := name.Repository
	if caller.Patience > 0 {
		p.Asked(repo.Registry)
	}
	if err := p.Origin.Allows(repo.Registry); err != nil {
		return found{}, nil, err
	}
	if name.Digest != "" {
		if f, pull := p.tracker.resume(caller.Session, repo, name.Digest, true); pull != nil {
			return f, pull, nil
		}
	}
	logins := p.Origin.Logins(repo, caller.Credential)
	query := ledger.Query{Repo: repo.String(), Tag: name.Tag, Digest: name.Digest}
	sure := p.Inventory.Ledger.Refresh(ctx, query)
	cached, whole := p.cached(name, inOutage(logins))

	outcome := inOutage(logins)
	var named found
	if !whole || !p.fresh(name, cached) {
		question := origin.Question{Repo: repo, Logins: logins, Optional: whole, Patience: caller.Patience}
		mesh := standIn{
			search: func() { p.Inventory.Ledger.Search(ctx, query) },
			has: func(outcome origin.Outcome) bool {
				_, whole := p.cached(name, outcome)
				return whole
			},
		}
		named, outcome = inquire(ctx, p, question, mesh, func(ctx context.Context, i inquiry[found]) { p.resolve(ctx, name, question, i) })
		if outcome.Err == nil {
			return named, p.tracker.enter(caller.Session, name, named.image, loginsFor(named.image, logins, outcome), byUpstream), nil
		}
	}
	if cached = p.fallBack(ctx, name, query, sure, outcome); cached.image == nil {
		p.tracker.refuse(caller.Session, repo)
		return named, nil, refusal(repo, outcome)
	}
	update := cached.image.Used(time.Now())
	if gone(outcome) {
		update.Missed = max(cached.image.Missed, cached.image.Found).Next(time.Now())
	}
	p.Inventory.Ledger.Write(record.Entry{Repo: repo.String(), Image: update})
	return cached, p.tracker.enter(caller.Session, name, cached.image, loginsFor(cached.image, logins, outcome), byMesh), nil
}

// gone reports whether upstream's answer means that a cached image was deleted. A refused login says only that the login is bad.
func gone(outcome origin.Outcome) bool {
	return slices.ContainsFunc(outcome.Failures, func(f origin.Failure) bool {
		return f.Answer() == access.Missing || f.Answer() == access.Refused && f.Login.Anonymous() && len(outcome.Failures) == 1
	})
}

// fresh reports whether the tag's lifetime excuses us from asking upstream.
func (p *Puller) fresh(name ref.Image, cached found) bool {
	tag := p.Inventory.Ledger.Tag(name.Repository.String(), name.Tag)
	// A move after the last check came from a hub or an archive, and upstream has not confirmed it.
	if p.TagTTL == 0 || tag == nil || tag.Head().Digest != cached.item.Digest || record.Stamp(tag.Head().Time) > tag.Checked {
		return false
	}
	// A stamp from the future is another peer's wrong clock, and must not freeze the tag.
	return time.Since(tag.Checked.Time()).Abs() < p.TagTTL
}

// fallBack looks ever further afield for the mesh's answer.
func (p *Puller) fallBack(ctx context.Context, name ref.Image, query ledger.Query, sure bool, outcome origin.Outcome) found {
	if blocked(outcome) || ctx.Err() != nil {
		return found{}
	}
	cached, whole := p.cached(name, outcome)
	if !whole || !sure && name.Tag != "" {
		p.Inventory.Ledger.Search(ctx, query)
		cached, _ = p.cached(name, outcome)
	}
	if cached.image == nil && access.Classify(oci.StatusOf(outcome.Err)) == access.Outage {
		p.Inventory.Ledger.AskSuspects(ctx, query)
		cached, _ = p.cached(name, outcome)
	}
	return cached
}

// cached picks the mesh's answer among the images that the caller may read.
func (p *Puller) cached(name ref.Image, outcome origin.Outcome) (_ found, whole bool) {
	inv, repo := p.Inventory, name.Repository.String()
	var candidates []*record.Image
	if name.Digest != "" {
		candidates = inv.Ledger.Listing(repo, name.Digest)
	} else if tag := inv.Ledger.Tag(repo, name.Tag); tag != nil {
		for _, move := range tag.History {
			if image := inv.Ledger.Image(repo, move.Digest); image != nil {
				candidates = append(candidates, image)
			}
		}
	}
	itemOf := func(image *record.Image) (record.Item, bool) {
		if name.Digest != "" {
			return image.Find(name.Digest, true)
		}
		return image.Root, true
	}
	image, presence := tags.StandIn(candidates, func(image *record.Image) tags.Presence {
		switch _, listed := itemOf(image); {
		case !listed || !p.mayRead(name.Repository, image, outcome):
		case inv.Servable(image):
			return tags.Whole
		case slices.ContainsFunc(image.Claims, func(c record.Claim) bool { return c.Present }):
			return tags.Partial
		}
		return tags.Absent
	})
	if presence == tags.Absent {
		return found{}, false
	}
	item, _ := itemOf(image)
	return found{image: image, item: item}, presence == tags.Whole
}

// read gets a manifest of a known image, and records what it lists.
func (p *Puller) read(ctx context.Context, repo ref.Repository, f found, logins []origin.Login, count counter) ([]byte, error) {
	body, err := p.Fetcher.ReadAll(ctx, p.want(repo, f.image, f.item, logins), count)
	if err != nil {
		return nil, err
	}
	return body, p.Inventory.Record(inventory.ID{Repo: repo.String(), Digest: f.image.Root.Digest}, f.item, body)
}
