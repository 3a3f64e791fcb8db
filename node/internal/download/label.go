package download

import (
	"context"
	"errors"
	"fmt"
	"strings"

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

func labelOf(want Request) label { return label{want.Repo.String(), want.Public} }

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
func (e *Engine) vet(ctx context.Context, want Request, about transfer.About) (Request, error) {
	if about.Size != want.Item.Size {
		return want, fmt.Errorf("its copy has %d bytes, and the manifest says %d", about.Size, want.Item.Size)
	}
	if want.Item.Verified {
		return want, nil
	}
	switch from := parseLabel(about.Label); {
	case from.public || from.repo == want.Repo.String():
		// An unfinished copy proves nothing until it is verified.
		want.Item.Verified = about.Complete
	case from.registry() == want.Repo.Registry && e.confirm(ctx, want):
		want.Item.Verified = about.Complete
	default:
		return want, errNotTheirs
	}
	if want.Item.Verified {
		e.markVerified(want)
	}
	return want, nil
}

func (e *Engine) confirm(ctx context.Context, want Request) bool {
	size, result := e.cfg.Registries.Confirm(ctx, want.upstreamRequest(), want.Item)
	return result.Err == nil && size == want.Item.Size
}
