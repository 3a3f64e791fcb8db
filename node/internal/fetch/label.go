package fetch

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/p2p/transfer"
)

var errNotTheirs = errors.New("its copy came from a private repository")

// label travels with each copy and says whose bytes they are. Knowing a digest
// proves nothing, so another repository may use a copy only if the bytes are
// public, or if the same registry confirms that it has them there too.
type label struct {
	repo   string
	public bool
}

func labelOf(want Want) label { return label{want.Repo.String(), want.Public} }

func (l label) String() string {
	if l.public {
		return "public " + l.repo
	}
	return "private " + l.repo
}

func parseLabel(text string) label {
	visibility, repo, _ := strings.Cut(text, " ")
	return label{repo, visibility == "public"}
}

func (l label) registry() string {
	registry, _, _ := strings.Cut(l.repo, "/")
	return registry
}

// vet decides whether a copy may be used for want. It returns want with what it has learnt.
func (f *Fetcher) vet(ctx context.Context, want Want, about transfer.About) (Want, error) {
	if about.Size != want.Item.Size {
		return want, fmt.Errorf("its copy has %d bytes, and the manifest says %d", about.Size, want.Item.Size)
	}
	if want.Item.Proven {
		return want, nil
	}
	switch from := parseLabel(about.Label); {
	case from.public || from.repo == want.Repo.String():
		// An unfinished copy proves nothing until it is verified.
		want.Item.Proven = about.Complete
	case from.registry() == want.Repo.Registry && f.confirm(ctx, want):
		want.Item.Proven = about.Complete
	default:
		return want, errNotTheirs
	}
	if want.Item.Proven {
		f.Proved(want)
	}
	return want, nil
}

func (f *Fetcher) confirm(ctx context.Context, want Want) bool {
	size, outcome := origin.Ask(ctx, f.Origin, want.question(), func(credential oci.Credential) (int64, error) {
		if want.Item.IsManifest() {
			resolved, err := f.Origin.ConfirmManifest(ctx, want.Repo, credential, want.Item.Digest, want.Item.Size)
			return resolved.Size, err
		}
		return f.Origin.ConfirmBlob(ctx, want.Repo, credential, want.Item.Digest, want.Item.Size)
	})
	return outcome.Err == nil && size == want.Item.Size
}

func (w Want) question() origin.Question {
	return origin.Question{Repo: w.Repo, Logins: w.Logins, Optional: w.Background}
}
