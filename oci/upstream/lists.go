package upstream

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	maxListPages = 2000
	maxListBytes = 8 << 20
	maxTags      = 100_000
	maxReferrers = 10_000
	// tagsPerPage is the most that ECR and Distribution accept.
	tagsPerPage = "1000"
)

// Tags returns every page of the repository's tags, sorted. What is not a valid
// tag is left out.
func (c *Client) Tags(ctx context.Context, repo ref.Repository, login oci.Credential) ([]string, error) {
	return ask(ctx, c, request{repo: repo, login: login, purpose: forTags}, func(ctx context.Context, s source) ([]string, error) {
		start := s.withNamespace(url.URL{Path: s.api(s.path + "/tags/list"), RawQuery: "n=" + tagsPerPage})
		entries, err := s.list(ctx, listing{what: "the tag list", field: "tags", start: start, accept: "application/json", limit: maxTags})
		var tags []string
		for _, entry := range entries {
			var tag string
			if json.Unmarshal(entry, &tag) == nil && ref.CheckTag(tag) == nil {
				tags = append(tags, tag)
			}
		}
		slices.Sort(tags)
		return slices.Compact(tags), err
	})
}

// Referrers returns every page of a manifest's referrers as one image index. A
// registry without that API answers 404, which sends clients to a fallback tag.
func (c *Client) Referrers(ctx context.Context, repo ref.Repository, login oci.Credential, d digest.Digest) ([]byte, error) {
	if err := checkDigest(repo, d); err != nil {
		return nil, err
	}
	return ask(ctx, c, request{repo: repo, login: login, purpose: forTags}, func(ctx context.Context, s source) ([]byte, error) {
		entries, err := s.list(ctx, listing{
			what: "the referrers of " + d.String(), field: "manifests", start: s.target("referrers", d.String()), accept: v1.MediaTypeImageIndex, limit: maxReferrers,
		})
		if err != nil {
			return nil, err
		}
		return json.Marshal(struct {
			SchemaVersion int               `json:"schemaVersion"`
			MediaType     string            `json:"mediaType"`
			Manifests     []json.RawMessage `json:"manifests"`
		}{2, v1.MediaTypeImageIndex, entries})
	})
}

// listing describes a paged list whose entries are in one field of each page.
type listing struct {
	what, field, accept string
	start               url.URL
	limit               int
}

func (s source) list(ctx context.Context, l listing) ([]json.RawMessage, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, s.client.timeouts.document, errSilent)
	defer cancel()
	tooLong := oci.Errorf(http.StatusUnprocessableEntity, "UNSUPPORTED", "%s: %s passes the limit of %d entries, %d pages or %d bytes; ask the registry directly",
		s.label, l.what, l.limit, maxListPages, maxListBytes)
	entries, target, budget := []json.RawMessage{}, l.start, int64(maxListBytes)
	for range maxListPages {
		r, err := s.do(ctx, query{method: http.MethodGet, target: target, accept: l.accept})
		if err != nil {
			return nil, err
		}
		if r.StatusCode != http.StatusOK {
			return nil, s.refusal(ctx, r, l.what, "NAME_UNKNOWN")
		}
		body, fits, err := s.readDocument(r, budget)
		if err != nil {
			return nil, err
		}
		if !fits {
			return nil, tooLong
		}
		if entries, err = appendEntries(entries, body, l.field, l.limit+1); err != nil || !s.isList(body, l.field) {
			return nil, s.nonsense("what it sent for %s is not such a list", l.what)
		}
		if len(entries) > l.limit {
			return nil, tooLong
		}
		link := parseNextLink(r.Header.Values("Link"))
		if link == "" {
			return entries, nil
		}
		next, err := s.nextPage(r, l.start, link)
		if err != nil || next == target {
			return nil, s.nonsense("its link to the next page of %s leads nowhere", l.what)
		}
		target, budget = next, budget-int64(len(body))
	}
	return nil, tooLong
}

// isList tells a list, even one that leaves out its empty field, from a gateway's notice in JSON.
func (s source) isList(page []byte, field string) bool {
	var fields struct {
		Tags, Manifests json.RawMessage
		Name, MediaType string
	}
	if err := json.Unmarshal(page, &fields); err != nil {
		return false
	}
	if field == "manifests" {
		return fields.Manifests != nil || fields.MediaType == v1.MediaTypeImageIndex
	}
	return fields.Tags != nil || fields.Name == s.path
}

// appendEntries stops at limit entries in all, before tiny ones can fill the memory.
func appendEntries(entries []json.RawMessage, page []byte, field string, limit int) ([]json.RawMessage, error) {
	var fields struct{ Tags, Manifests json.RawMessage }
	if err := json.Unmarshal(page, &fields); err != nil {
		return nil, err
	}
	list := fields.Tags
	if field == "manifests" {
		list = fields.Manifests
	}
	if list == nil || string(list) == "null" {
		return entries, nil
	}
	decoder := json.NewDecoder(bytes.NewReader(list))
	if opening, _ := decoder.Token(); opening != json.Delim('[') {
		return nil, errors.New("not a list")
	}
	for decoder.More() && len(entries) < limit {
		var entry json.RawMessage
		if err := decoder.Decode(&entry); err != nil {
			return nil, err
		}
		entries = append(entries, entry)
	}
	return entries, nil
}

// nextPage stays at the registry whatever host a link names. Behind a proxy or
// a redirect, that host is an inner one and only the query is of use.
func (s source) nextPage(r reply, start url.URL, link string) (url.URL, error) {
	linked, err := r.Request.URL.Parse(link)
	if err != nil {
		return url.URL{}, err
	}
	next := url.URL{Path: start.Path, RawQuery: strings.ReplaceAll(linked.RawQuery, " ", "%20")}
	if !r.foreign && sameSite(r.Request.URL, linked) {
		next.Path = linked.Path
	}
	return s.withNamespace(next), nil
}

// parseNextLink returns the target of the link with rel="next", or "".
func parseNextLink(lines []string) string {
	for _, rest := range lines {
		for {
			var target string
			var closed bool
			_, rest, _ = strings.Cut(rest, "<")
			if target, rest, closed = strings.Cut(rest, ">"); !closed {
				break
			}
			for rest = strings.TrimSpace(rest); strings.HasPrefix(rest, ";"); rest = strings.TrimSpace(rest) {
				var key, value string
				if key, rest = cutAny(rest[1:], "=;,"); strings.HasPrefix(rest, "=") {
					value, rest = cutValue(strings.TrimSpace(rest[1:]), ";,")
				}
				if strings.EqualFold(strings.TrimSpace(key), "rel") && slices.Contains(strings.Fields(strings.ToLower(value)), "next") {
					return strings.TrimSpace(target)
				}
			}
		}
	}
	return ""
}
