package upstream

import (
	"context"
	"encoding/base64"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

// do sends a request with the authorization that the registry requires. The response may still have an error status.
//
// That takes one round trip with a cached token, two for a new repository on a known registry, and three on first
// contact.
func (rc repoClient) do(ctx context.Context, req apiRequest) (apiResponse, error) {
	var authorization string
	var previousErr error
	var justIssued bool
	previous := rc.state.challenge.Load()
	if cached, ok := rc.cachedToken(); ok && !rc.newToken {
		authorization = cached.authorization
	} else if previous != nil {
		authorization, previousErr = rc.authorizationFor(ctx, *previous)
		justIssued = true
		// After a refusal the request is still sent, because this repository may just have another realm.
		status := oci.StatusOf(previousErr)
		if previousErr != nil && (status < 400 || status >= 500 || status == http.StatusTooManyRequests) {
			if status == 0 && ctx.Err() == nil {
				rc.state.challenge.CompareAndSwap(previous, nil) // the realm may have moved
			}
			return apiResponse{}, previousErr
		}
	}
	first, err := rc.send(ctx, req, authorization)
	if err != nil {
		return apiResponse{}, err
	}
	if first.crossSite {
		return rc.authorizeCrossSite(ctx, req, first)
	}
	required := rc.challengeIn(ctx, first, authorization)
	if required == nil {
		return first, nil
	}
	rc.state.challenge.Store(&challenge{bearer: required.bearer, realm: required.realm, service: required.service})
	if justIssued && rc.sameChallenge(*previous, *required) {
		if previousErr == nil {
			return first, nil
		}
		first.discard()
		return apiResponse{}, previousErr
	}
	if !required.bearer && rc.credential.Anonymous() {
		return first, nil
	}
	first.discard()
	rc.dropToken(authorization)
	authorization, err = rc.authorizationFor(ctx, *required)
	if err != nil {
		return apiResponse{}, err
	}
	second, err := rc.send(ctx, req, authorization)
	if err != nil || !second.crossSite {
		return second, err
	}
	return rc.authorizeCrossSite(ctx, req, second)
}

// challengeIn returns the challenge to satisfy after a response, or nil. Some registries hide private repositories
// behind 403 or 404, and send a challenge only at /v2/.
func (rc repoClient) challengeIn(ctx context.Context, r apiResponse, sent string) *challenge {
	if r.StatusCode == http.StatusUnauthorized {
		return parseChallenge(r.Header)
	}
	hidden := r.StatusCode == http.StatusForbidden || r.StatusCode == http.StatusNotFound
	if !hidden || sent != "" || rc.credential.Anonymous() {
		return nil
	}
	if known := rc.state.challenge.Load(); known != nil || rc.state.pinged.Load() {
		return known
	}
	ping, err := rc.send(ctx, rc.pingRequest(), "")
	if err != nil {
		return nil
	}
	defer ping.discard()
	if ping.StatusCode == http.StatusUnauthorized && !ping.crossSite {
		return parseChallenge(ping.Header)
	}
	rc.state.pinged.Store(ping.StatusCode == http.StatusOK)
	return nil
}

// sameChallenge reports whether the required challenge would lead to the same token as the previous one.
func (rc repoClient) sameChallenge(previous, required challenge) bool {
	return previous.bearer == required.bearer && previous.realm == required.realm && previous.service == required.service &&
		slices.Equal(rc.scopes(previous), rc.scopes(required))
}

// scopes returns the scopes to request. Those of the challenge come first, because some token services read only the
// first.
func (rc repoClient) scopes(c challenge) []string {
	scopes := strings.Fields(c.scope)
	if pull := "repository:" + rc.path + ":pull"; !slices.Contains(scopes, pull) {
		scopes = append(scopes, pull)
	}
	return scopes
}

// authorizationFor returns the value of the Authorization header for a challenge. It may be empty.
func (rc repoClient) authorizationFor(ctx context.Context, c challenge) (string, error) {
	switch {
	case rc.credential.RegistryToken != "":
		return rc.bearer(rc.credential.RegistryToken, http.StatusUnauthorized)
	case c.bearer && rc.newToken:
		return rc.replaceToken(ctx, c)
	case c.bearer:
		return rc.sharedToken(ctx, c)
	case rc.credential.Username == "" && rc.credential.Password == "":
		return "", nil
	default:
		return "Basic " + basicValue(rc.credential), nil
	}
}

func basicValue(credential oci.Credential) string {
	return base64.StdEncoding.EncodeToString([]byte(credential.Username + ":" + credential.Password))
}

// authorizeCrossSite handles a redirect to a second registry that requires its own token. The token is requested
// anonymously, because the credential is not meant for that registry.
func (rc repoClient) authorizeCrossSite(ctx context.Context, req apiRequest, r apiResponse) (apiResponse, error) {
	required := parseChallenge(r.Header)
	if r.StatusCode != http.StatusUnauthorized || required == nil || !required.bearer {
		return r, nil
	}
	location := r.Request.URL
	other := repoClient{
		client: rc.client, label: rc.label, path: rc.path,
		state: &hostState{host: location.Host, plainOnly: location.Scheme == "http", network: rc.state.network},
	}
	issued, err := other.exchange(ctx, *required)
	if err != nil {
		return r, nil // the 401 is more informative than this error
	}
	r.discard()
	req.target = url.URL{Path: location.Path, RawPath: location.RawPath, RawQuery: location.RawQuery}
	second, err := other.send(ctx, req, issued.authorization)
	second.crossSite = true
	return second, err
}
