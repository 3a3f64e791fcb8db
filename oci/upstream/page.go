package upstream

import (
	"context"
	"net/http"
	"net/url"
	"strings"
)

func hasType(header http.Header, mediaType string) bool {
	return strings.HasPrefix(strings.ToLower(header.Get("Content-Type")), mediaType)
}

func isHTML(header http.Header) bool {
	return hasType(header, "text/html") || hasType(header, "application/xhtml")
}

// hasRegistryHeaders reports whether a response has a header that proxies' and gateways' own pages lack.
func hasRegistryHeaders(header http.Header) bool {
	return header.Get("Docker-Distribution-Api-Version") != "" || parseChallenge(header) != nil
}

// mayBePage reports whether a response could be a proxy's or a gateway's own.
func mayBePage(header http.Header) bool {
	return !hasRegistryHeaders(header) && (isHTML(header) || hasType(header, "application/json"))
}

// isRegistry asks the root of the API. A web server that checks logins for a registry refuses
// with a page too, but unlike one that has taken the registry's place, it still answers there as a registry.
func (s source) isRegistry(ctx context.Context) bool {
	r, err := s.send(ctx, query{method: http.MethodGet, target: url.URL{Path: s.api("")}}, "")
	if err != nil {
		return false
	}
	defer r.discard()
	return hasRegistryHeaders(r.Header) || r.StatusCode == http.StatusOK && !isHTML(r.Header)
}
