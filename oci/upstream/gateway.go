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

// mayBeGatewayPage reports whether a response could come from a proxy or a gateway, and not from the registry.
func mayBeGatewayPage(header http.Header) bool {
	return !hasRegistryHeaders(header) && (isHTML(header) || hasType(header, "application/json"))
}

// pingRequest is a request for the root of the API.
func (rc repoClient) pingRequest() apiRequest {
	return apiRequest{method: http.MethodGet, target: url.URL{Path: rc.api("")}}
}

// isRegistry reports whether the root of the API responds like a registry. A web server that authenticates for a
// registry may refuse with an HTML page, like one that has replaced the registry, but only the former passes this check.
func (rc repoClient) isRegistry(ctx context.Context) bool {
	r, err := rc.send(ctx, rc.pingRequest(), "")
	if err != nil {
		return false
	}
	defer r.discard()
	return hasRegistryHeaders(r.Header) || r.StatusCode == http.StatusOK && !isHTML(r.Header)
}
