package pull

import (
	"bytes"
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/access"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ledger"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/endpoint"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// listRenewal keeps an unchanged list that is still asked for from expiring.
const listRenewal = time.Hour

// Tags implements endpoint.Backend.
func (p *Puller) Tags(ctx context.Context, caller endpoint.Caller, repo ref.Repository) ([]string, error) {
	lines, err := p.list(ctx, caller, repo, "tags", func(ctx context.Context, credential oci.Credential) ([]byte, error) {
		tags, err := p.Origin.Tags(ctx, repo, credential)
		return []byte(strings.Join(tags, "\n")), err
	})
	return strings.Fields(string(lines)), err
}

// Referrers implements endpoint.Backend.
func (p *Puller) Referrers(ctx context.Context, caller endpoint.Caller, repo ref.Repository, d digest.Digest) ([]byte, error) {
	return p.list(ctx, caller, repo, "referrers "+d.String(), func(ctx context.Context, credential oci.Credential) ([]byte, error) {
		return p.Origin.Referrers(ctx, repo, credential, d)
	})
}

// list passes a question through, and keeps each login's answer apart: registries may show each a different list.
func (p *Puller) list(ctx context.Context, caller endpoint.Caller, repo ref.Repository, what string, ask func(context.Context, oci.Credential) ([]byte, error)) ([]byte, error) {
	if err := p.Origin.Allows(repo.Registry); err != nil {
		return nil, err
	}
	logins := p.Origin.Logins(repo, caller.Credential)
	query := ledger.Query{Repo: repo.String(), Keys: []record.Key{p.listKey(repo, what, origin.Login{})}}
	for _, login := range logins {
		query.Keys = append(query.Keys, p.listKey(repo, what, login))
	}
	p.Inventory.Ledger.Refresh(ctx, query)

	question := origin.Question{Repo: repo, Logins: logins, Optional: p.seenList(repo, what, inOutage(logins)) != nil}
	mesh := standIn{
		search: func() { p.Inventory.Ledger.Search(ctx, query) },
		has:    func(outcome origin.Outcome) bool { return p.seenList(repo, what, outcome) != nil },
	}
	body, outcome := inquire(ctx, p, question, mesh, func(ctx context.Context, i inquiry[[]byte]) {
		body, outcome := origin.Ask(ctx, p.Origin, question, func(credential oci.Credential) ([]byte, error) { return ask(ctx, credential) })
		p.keepLists(ctx, repo, what, body, outcome)
		i.answer(body, outcome)
	})
	if outcome.Err == nil {
		return body, nil
	}
	seen := p.seenList(repo, what, outcome)
	if seen == nil && !blocked(outcome) {
		p.Inventory.Ledger.Search(ctx, query)
		seen = p.seenList(repo, what, outcome)
	}
	switch {
	case seen == nil:
		return nil, refusal(repo, outcome)
	case seen.Status == http.StatusNotFound:
		// For referrers, this is what sends a client on to the signature tags.
		return nil, oci.Errorf(http.StatusNotFound, "NAME_UNKNOWN", "%s has no such list for %s", repo.Registry, repo)
	default:
		return seen.Body, nil
	}
}

func (p *Puller) listKey(repo ref.Repository, what string, login origin.Login) record.Key {
	return record.Key{Repo: repo.String(), Kind: record.KindList, ID: what + " " + p.Origin.GrantID(repo, login)}
}

// seenList finds an earlier answer to one of the caller's logins, or to anybody anonymous.
func (p *Puller) seenList(repo ref.Repository, what string, outcome origin.Outcome) *record.List {
	if blocked(outcome) {
		return nil
	}
	for _, failure := range slices.Concat(outcome.Failures, []origin.Failure{{Err: outcome.Err}}) {
		list := p.Inventory.Ledger.Get(p.listKey(repo, what, failure.Login)).List
		usable := list != nil && (list.Status == http.StatusOK || list.Status == http.StatusNotFound && failure.Answer() == access.Outage)
		if usable && access.MayRead(failure.Answer(), failure.Login.Anonymous(), !p.grant(repo, failure.Login).Withdrawn) {
			return list
		}
	}
	return nil
}

func (p *Puller) keepLists(ctx context.Context, repo ref.Repository, what string, body []byte, outcome origin.Outcome) {
	var updates []record.Entry
	keep := func(login origin.Login, status int, body []byte, replaces func(old *record.List) bool) {
		key := p.listKey(repo, what, login)
		old := p.Inventory.Ledger.Get(key).List
		if !replaces(old) {
			return
		}
		list := &record.List{ID: key.ID, Stamp: record.StampAt(time.Now()), Status: status, Body: body}
		if old != nil {
			list.Stamp = old.Stamp.Next(time.Now())
		}
		updates = append(updates, record.Entry{Repo: key.Repo, List: list})
	}
	if outcome.Err == nil && len(body) <= record.MaxListSize {
		keep(outcome.Accepted, http.StatusOK, body, func(old *record.List) bool {
			return old == nil || old.Status != http.StatusOK || !bytes.Equal(old.Body, body) || time.Since(old.Stamp.Time()) > listRenewal
		})
	}
	for _, failure := range outcome.Failures {
		switch answer := failure.Answer(); {
		case answer == access.Refused && !failure.Login.Anonymous():
			keep(failure.Login, http.StatusForbidden, nil, func(old *record.List) bool { return old != nil && old.Status != http.StatusForbidden })
		case answer == access.Missing:
			// Only for repositories that the mesh has, so that guessing names stores nothing.
			keep(failure.Login, http.StatusNotFound, nil, func(old *record.List) bool { return old == nil && p.hasSubject(repo, what) })
		}
	}
	p.Inventory.Ledger.Publish(ctx, updates...)
}

func (p *Puller) hasSubject(repo ref.Repository, what string) bool {
	subject, isReferrers := strings.CutPrefix(what, "referrers ")
	return isReferrers && p.knows(ref.Image{Repository: repo, Digest: digest.Digest(subject)})
}
