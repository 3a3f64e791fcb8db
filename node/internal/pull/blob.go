package pull

import (
	"context"
	"io"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/fetch"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ledger"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/endpoint"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Blob implements endpoint.Backend.
func (p *Puller) Blob(ctx context.Context, caller endpoint.Caller, repo ref.Repository, d digest.Digest) (endpoint.Blob, error) {
	if err := p.Origin.Allows(repo.Registry); err != nil {
		return nil, err
	}
	f, pull := p.tracker.resume(caller.Session, repo, d, false)
	if pull == nil {
		var err error
		if f, pull, err = p.admitToBlob(ctx, caller, repo, d); err != nil {
			return nil, err
		}
	}
	pull.leave()
	return blob{p.Fetcher, p.want(repo, f.image, f.item, pull.logins), pull}, nil
}

// admitToBlob is for a caller that has not come by way of a manifest. Knowing a digest proves nothing.
func (p *Puller) admitToBlob(ctx context.Context, caller endpoint.Caller, repo ref.Repository, d digest.Digest) (found, *pull, error) {
	name, query := ref.Image{Repository: repo, Digest: d}, ledger.Query{Repo: repo.String(), Digest: d}
	logins := p.Origin.Logins(repo, caller.Credential)
	enter := func(f found, outcome origin.Outcome, by answeredBy) (found, *pull, error) {
		return f, p.tracker.enter(caller.Session, name, f.image, loginsFor(f.image, logins, outcome), by), nil
	}
	readable := func(outcome origin.Outcome) found {
		return p.listing(repo, d, func(image *record.Image) bool { return p.mayRead(repo, image, outcome) })
	}
	public := func() found { return readable(inOutage([]origin.Login{{}})) }
	if public().image == nil {
		p.Inventory.Ledger.Refresh(ctx, query)
	}
	if f := public(); f.image != nil {
		return enter(f, inOutage(logins), byMesh)
	}

	question := origin.Question{Repo: repo, Logins: logins, Optional: readable(inOutage(logins)).image != nil, Patience: caller.Patience}
	mesh := standIn{
		search: func() { p.Inventory.Ledger.Search(ctx, query) },
		has:    func(outcome origin.Outcome) bool { return readable(outcome).image != nil },
	}
	listed := p.listing(repo, d, func(*record.Image) bool { return true })
	if listed.image == nil {
		listed.item.Size = -1
	}
	size, outcome := inquire(ctx, p, question, mesh, func(ctx context.Context, i inquiry[int64]) {
		size, outcome := origin.Ask(ctx, p.Origin, question, func(credential oci.Credential) (int64, error) {
			return p.Origin.ConfirmBlob(ctx, repo, credential, d, listed.item.Size)
		})
		p.noteRefusals(ctx, ref.Image{Repository: repo}, outcome)
		i.answer(size, outcome)
	})
	if outcome.Err == nil {
		// Upstream has vouched for this blob and no more, so the caller is admitted to no image.
		f := p.listing(repo, d, func(*record.Image) bool { return true })
		if f.image == nil || f.item.Size != size {
			f = found{item: record.Item{Digest: d, Size: size}}
		}
		return f, p.tracker.enter("", name, nil, loginsFor(nil, logins, outcome), byUpstream), nil
	}
	f := readable(outcome)
	if f.image == nil && !blocked(outcome) {
		p.Inventory.Ledger.Search(ctx, query)
		f = readable(outcome)
	}
	if f.image == nil {
		return found{}, nil, refusal(repo, outcome)
	}
	return enter(f, outcome, byMesh)
}

// listing finds an image that lists a blob, preferring one that has proved it.
func (p *Puller) listing(repo ref.Repository, d digest.Digest, suitable func(*record.Image) bool) found {
	var best found
	for _, image := range p.Inventory.Ledger.Listing(repo.String(), d) {
		if item, listed := image.Find(d, false); listed && (best.image == nil || item.Proven && !best.item.Proven) && suitable(image) {
			best = found{image: image, item: item}
		}
	}
	return best
}

type blob struct {
	fetcher *fetch.Fetcher
	want    fetch.Want
	pull    *pull
}

func (b blob) Size() int64 { return b.want.Item.Size }

func (b blob) Open(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	b.pull.rejoin()
	stream, err := b.fetcher.Open(ctx, b.want, offset, length, b.pull.count)
	if err != nil {
		b.pull.leave()
		return nil, err
	}
	return body{stream, b.pull}, nil
}

type body struct {
	*fetch.Stream
	pull *pull
}

func (b body) Close() error {
	defer b.pull.leave()
	return b.Stream.Close()
}
