package pull

import (
	"bytes"
	"context"
	"net/http"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/access"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ledger"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/tags"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

// maxAskings bounds how often one pull asks about a tag that keeps moving.
const maxAskings = 3

// lookUp is a way to ask upstream what a reference means.
type lookUp func(context.Context, ref.Repository, oci.Credential, string) (upstream.Resolved, error)

// resolve asks upstream what a name means, reads that manifest and records both. It asks with HEAD, so that a
// manifest which the mesh has costs no GET, and once more with GET if the manifest that HEAD described cannot be had.
func (p *Puller) resolve(ctx context.Context, name ref.Image, q origin.Question, i inquiry[found]) {
	named, outcome, doubtful := p.resolveWith(ctx, name, q, i, p.headManifest)
	if doubtful {
		_, outcome, _ = p.resolveWith(ctx, name, q, i, p.Origin.GetManifest)
	}
	if outcome.Err != nil {
		i.answer(named, outcome)
	}
}

// headManifest does not believe a HEAD whose size contradicts a manifest that has been read.
func (p *Puller) headManifest(ctx context.Context, repo ref.Repository, credential oci.Credential, reference string) (upstream.Resolved, error) {
	resolved, err := p.Origin.Resolve(ctx, repo, credential, reference)
	if err != nil || resolved.Body != nil {
		return resolved, err
	}
	if image := p.Inventory.Ledger.Image(repo.String(), resolved.Digest); image != nil && image.Root.Size != resolved.Size {
		return p.Origin.GetManifest(ctx, repo, credential, reference)
	}
	return resolved, nil
}

// resolveWith answers the inquiry if it succeeds. Otherwise it returns the manifest that upstream has named, if any,
// and whether a wrong HEAD may be the cause.
func (p *Puller) resolveWith(
	ctx context.Context, name ref.Image, q origin.Question, i inquiry[found], look lookUp,
) (named found, _ origin.Outcome, doubtful bool) {
	repo := name.Repository
	resolved, updates, outcome := p.askAbout(ctx, name, q, look, i.heard)
	p.noteRefusals(ctx, name, outcome)
	if outcome.Err != nil {
		return found{}, outcome, false
	}
	f := p.locate(name, resolved, outcome.Accepted)
	id := inventory.ID{Repo: repo.String(), Digest: f.image.Root.Digest}
	defer p.Inventory.Use(id)()
	logins := loginsFor(f.image, q.Logins, outcome)
	update, err := p.learn(ctx, name, &f, resolved.Body, logins, outcome.Accepted)
	if err != nil {
		// The tag stays where it was: nothing has shown that it points at a manifest.
		status := oci.StatusOf(err)
		doubtful = resolved.Body == nil && status != 0 && status != http.StatusTooManyRequests && status != http.StatusUnprocessableEntity
		return found{item: f.item}, origin.Unanswered(q.Logins, err), doubtful
	}
	p.Inventory.Ledger.Publish(ctx, append(updates, record.Entry{Repo: id.Repo, Image: update})...)
	p.Inventory.Claim(id)
	p.Inventory.Prove(id, f.item)
	f.image = record.Merge(record.Entry{Image: f.image}, record.Entry{Image: update}).Image
	p.tracker.expect(id, logins)
	i.answer(f, outcome)

	p.noteAcceptance(ctx, name, f.image, outcome.Accepted)
	if f.image.Visibility == record.Unknown {
		p.findVisibility(ctx, repo, f.image)
	}
	return f, outcome, false
}

// askAbout returns upstream's answer, and for a tag the update that it calls for.
func (p *Puller) askAbout(
	ctx context.Context, name ref.Image, q origin.Question, look lookUp, heard func(),
) (upstream.Resolved, []record.Entry, origin.Outcome) {
	records, repo := p.Inventory.Ledger, name.Repository.String()
	for asking := 1; ; asking++ {
		before := records.Tag(repo, name.Tag).Head()
		resolved, outcome := origin.Ask(ctx, p.Origin, q, func(credential oci.Credential) (upstream.Resolved, error) {
			return look(ctx, name.Repository, credential, name.Reference())
		})
		if outcome.Err != nil {
			return resolved, nil, outcome
		}
		if heard(); name.Digest != "" {
			return resolved, nil, outcome
		}
		if resolved.Digest != before.Digest {
			// A version read from keepers that are behind would put this move before older ones.
			records.Thorough(ctx, ledger.Query{Repo: repo, Tag: name.Tag, Digest: resolved.Digest})
		}
		head, askAgain := tags.Observe(before, records.Tag(repo, name.Tag).Head(), resolved.Digest, time.Now(), p.Inventory.Mesh.Name())
		if !askAgain {
			tag := &record.Tag{Name: name.Tag, History: []record.Move{head}}
			if p.TagTTL > 0 {
				tag.Checked = record.StampAt(time.Now())
			}
			return resolved, []record.Entry{{Repo: repo, Tag: tag}}, outcome
		}
		if asking == maxAskings {
			return resolved, nil, outcome
		}
	}
}

// locate finds the image that a manifest belongs to. A tag always names the root of one.
func (p *Puller) locate(name ref.Image, resolved upstream.Resolved, accepted origin.Login) found {
	for _, image := range p.Inventory.Ledger.Listing(name.Repository.String(), resolved.Digest) {
		item, listed := image.Find(resolved.Digest, true)
		// Reading one manifest anonymously is no licence for the private index that lists it.
		partOf := name.Digest != "" && (image.Visibility == record.Public || !accepted.Anonymous()) && !image.Tombstoned()
		if listed && item.Size == resolved.Size && (image.Root.Digest == resolved.Digest || partOf) {
			item.MediaType = resolved.MediaType
			return found{image: image, item: item}
		}
	}
	root := record.Item{Digest: resolved.Digest, Size: resolved.Size, MediaType: resolved.MediaType}
	return found{image: &record.Image{Root: root}, item: root}
}

// learn reads the manifest into f, and returns the image's update.
func (p *Puller) learn(
	ctx context.Context, name ref.Image, f *found, body []byte, logins []origin.Login, accepted origin.Login,
) (_ *record.Image, err error) {
	isRoot := f.item.Digest == f.image.Root.Digest
	want := p.want(name.Repository, f.image, f.item, logins)
	want.Public = want.Public || isRoot && accepted.Anonymous()
	if f.body, f.source = body, metrics.Upstream; body == nil {
		if f.body, err = p.Fetcher.ReadAll(ctx, want, func(source metrics.Source, _ int) { f.source = source }); err != nil {
			return nil, err
		}
	}
	mediaType, isManifest := manifest.Identify(f.item.MediaType, f.body)
	if !isManifest && name.Digest == "" {
		return nil, oci.Errorf(http.StatusBadGateway, "UNAVAILABLE",
			"%s: what the tag points at is not a manifest; is a login page in the way?", name)
	}
	f.item.MediaType = mediaType
	if isRoot && len(f.image.Listings) == 0 {
		corrected := *f.image
		corrected.Root.MediaType = mediaType
		f.image = &corrected
	}
	update, err := inventory.Learn(f.image, f.item, f.body)
	if err != nil {
		return nil, err
	}
	if body != nil {
		// If this fails, completing the image tries again.
		if release, err := p.Fetcher.Receive(ctx, want, bytes.NewReader(body)); err == nil {
			release()
		}
	}
	now := time.Now()
	update.LastUsed, update.Root.Proven = f.image.Used(now).LastUsed, update.Root.Proven || isRoot
	if want.Public {
		update.Visibility = record.Public
	}
	if f.image.GoneUpstream() {
		update.Found = f.image.Missed.Next(now)
	}
	return update, nil
}

// findVisibility asks once, anonymously, about an image that was pulled with a login. Until upstream tells, it counts as private.
func (p *Puller) findVisibility(ctx context.Context, repo ref.Repository, image *record.Image) {
	question := origin.Question{Repo: repo, Logins: []origin.Login{{}}, Optional: true}
	_, outcome := origin.Ask(ctx, p.Origin, question, func(anonymous oci.Credential) (upstream.Resolved, error) {
		return p.Origin.ConfirmManifest(ctx, repo, anonymous, image.Root.Digest, image.Root.Size)
	})
	update := &record.Image{Root: image.Root, Visibility: record.Public}
	if outcome.Err != nil {
		if update.Visibility = record.Private; access.Classify(oci.StatusOf(outcome.Err)) == access.Outage {
			return
		}
	}
	p.Inventory.Ledger.Write(record.Entry{Repo: repo.String(), Image: update})
}
