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

// Tags returns the repository's tags from all pages, sorted. Invalid tags are left out.
func (c *Client) Tags(ctx context.Context, repo ref.Repository, credential oci.Credential) ([]string, error) {
	op := operation{repo: repo, credential: credential, purpose: forTags}
	return tryHostsWithRetry(ctx, c, op, func(ctx context.Context, rc repoClient) ([]string, error) {
		start := rc.withNamespace(url.URL{Path: rc.api(rc.path + "/tags/list"), RawQuery: "n=" + tagsPerPage})
		entries, err := rc.list(ctx, listing{what: "the tag list", field: "tags", start: start, accept: "application/json", limit: maxTags})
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

// Referrers returns a manifest's referrers from all pages, as one image index. A registry without that API responds with
// 404, which makes clients use the fallback tag.
func (c *Client) Referrers(ctx context.Context, repo ref.Repository, credential oci.Credential, d digest.Digest) ([]byte, error) {
	if err := checkDigest(repo, d); err != nil {
		return nil, err
	}
	op := operation{repo: repo, credential: credential, purpose: forTags}
	return tryHostsWithRetry(ctx, c, op, func(ctx context.Context, rc repoClient) ([]byte, error) {
		entries, err := rc.list(ctx, listing{
			what: "the referrers of " + d.String(), field: "manifests",
			start: rc.target("referrers", d.String()), accept: v1.MediaTypeImageIndex, limit: maxReferrers,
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

func (rc repoClient) list(ctx context.Context, l listing) ([]json.RawMessage, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, rc.client.timeouts.document, errTimeout)
	defer cancel()
	tooLong := oci.Errorf(http.StatusUnprocessableEntity, "UNSUPPORTED",
		"%s: %s exceeds the limit of %d entries, %d pages or %d bytes; ask the registry directly",
		rc.label, l.what, l.limit, maxListPages, maxListBytes)
	entries := []json.RawMessage{}
	target := l.start
	budget := int64(maxListBytes)
	for range maxListPages {
		r, err := rc.do(ctx, apiRequest{method: http.MethodGet, target: target, accept: l.accept})
		if err != nil {
			return nil, err
		}
		if r.StatusCode != http.StatusOK {
			return nil, rc.errorFrom(ctx, r, l.what, "NAME_UNKNOWN")
		}
		body, fits, err := rc.readDocument(r, budget, nil)
		if err != nil {
			return nil, err
		}
		if !fits {
			return nil, tooLong
		}
		entries, err = rc.appendEntries(entries, body, l.field, l.limit+1)
		if err != nil {
			return nil, rc.invalidResponse("what it sent for %s is not such a list", l.what)
		}
		if len(entries) > l.limit {
			return nil, tooLong
		}
		link := parseNextLink(r.Header.Values("Link"))
		if link == "" {
			return entries, nil
		}
		next, err := rc.nextPage(r, l.start, link)
		if err != nil || next == target {
			return nil, rc.invalidResponse("its link to the next page of %s leads nowhere", l.what)
		}
		target = next
		budget -= int64(len(body))
	}
	return nil, tooLong
}

// appendEntries appends a page's entries. It stops at limit entries in total, so that many tiny ones cannot exhaust memory.
// A page may omit its empty list, but any other JSON, such as a gateway's notice, is an error.
func (rc repoClient) appendEntries(entries []json.RawMessage, page []byte, field string, limit int) ([]json.RawMessage, error) {
	var fields struct {
		Tags, Manifests json.RawMessage
		Name, MediaType string
	}
	if err := json.Unmarshal(page, &fields); err != nil {
		return nil, err
	}
	list := fields.Tags
	recognized := fields.Name == rc.path
	if field == "manifests" {
		list = fields.Manifests
		recognized = fields.MediaType == v1.MediaTypeImageIndex
	}
	if list == nil && recognized || string(list) == "null" {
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

// nextPage returns the path and query of the next page. The request goes to the registry, whatever host the link names:
// behind a proxy or a redirect that is an internal host, and only the query is usable.
func (rc repoClient) nextPage(r apiResponse, start url.URL, link string) (url.URL, error) {
	linked, err := r.Request.URL.Parse(link)
	if err != nil {
		return url.URL{}, err
	}
	next := url.URL{Path: start.Path, RawQuery: strings.ReplaceAll(linked.RawQuery, " ", "%20")}
	if !r.crossSite && sameSite(r.Request.URL, linked) {
		next.Path = linked.Path
	}
	return rc.withNamespace(next), nil
}

// parseNextLink returns the target of the link with rel="next", or "".
func parseNextLink(lines []string) string {
	for _, rest := range lines {
		for {
			var target string
			var closed bool
			_, rest, _ = strings.Cut(rest, "<")
			target, rest, closed = strings.Cut(rest, ">")
			if !closed {
				break
			}
			for rest = strings.TrimSpace(rest); strings.HasPrefix(rest, ";"); rest = strings.TrimSpace(rest) {
				var key, value string
				key, rest = cutAny(rest[1:], "=;,")
				if strings.HasPrefix(rest, "=") {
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
