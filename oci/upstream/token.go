package upstream

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"golang.org/x/net/http/httpguts"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

const (
	// defaultTokenSeconds is what the token protocol says a missing expires_in means.
	defaultTokenSeconds = 60
	// maxTokenSeconds bounds how long a revoked login goes unnoticed.
	maxTokenSeconds = 300
	maxTokenSize    = 32 << 10
	// maxTokenDocument leaves room for a token under both its names, and a refresh token.
	maxTokenDocument = 4 * maxTokenSize
)

// tokenKey is a hash, so that the cache keeps no password alive.
type tokenKey [sha256.Size]byte

type token struct {
	authorization string
	renewAt       time.Time
}

func (s source) tokenKey() tokenKey {
	l := s.login
	return sha256.Sum256(fmt.Appendf(nil, "%q", []string{s.origin.host, s.path, l.Username, l.Password, l.IdentityToken, l.RegistryToken}))
}

func (s source) heldToken() (token, bool) {
	held, ok := s.client.tokens.Get(s.tokenKey())
	return held, ok && time.Now().Before(held.renewAt)
}

// dropToken forgets a refused token, unless another request has replaced it already.
func (s source) dropToken(refused string) {
	if held, ok := s.heldToken(); ok && held.authorization == refused {
		s.client.tokens.Remove(s.tokenKey())
	}
}

// sharedToken makes one exchange for all who need the same token at the same time.
func (s source) sharedToken(ctx context.Context, c challenge) (string, error) {
	key := s.tokenKey()
	flight := fmt.Sprintf("%x %q %q %q", key, c.realm, c.service, s.scopes(c))
	result := s.client.exchanges.DoChan(flight, func() (any, error) {
		if held, ok := s.heldToken(); ok {
			return held.authorization, nil
		}
		issued, err := s.exchange(s.client.lifetime, c)
		if err == nil {
			s.client.tokens.Add(key, issued)
		}
		return issued.authorization, err
	})
	select {
	case outcome := <-result:
		return outcome.Val.(string), outcome.Err
	case <-ctx.Done():
		return "", s.silence(context.Cause(ctx))
	}
}

func (s source) exchange(ctx context.Context, c challenge) (token, error) {
	realm, err := url.Parse(c.realm)
	if err != nil {
		return token{}, s.nonsense("its token service has no valid URL")
	}
	if !s.mayVisit(realm) {
		return token{}, s.nonsense("its token service %s is not HTTPS; allow that host with --insecure-registry", site(realm))
	}
	// The library refuses a realm at a private address unless it is the registry
	// itself. Addresses are the guard's business, so the realm poses as the registry.
	service, err := name.NewRegistry(realm.Host)
	if err != nil {
		return token{}, s.nonsense("its token service has no valid host")
	}
	ctx, cancel := context.WithTimeoutCause(ctx, s.client.timeouts.header, errSilent)
	defer cancel()
	asked, wire := time.Now(), &tokenWire{source: s, realm: realm}
	issued, err := transport.Exchange(ctx, service, authenticator(s.login), wire, s.scopes(c), &transport.Challenge{
		Scheme:     "bearer",
		Parameters: map[string]string{"realm": c.realm, "service": c.service},
		Insecure:   realm.Scheme == "http",
	})
	// The library's own messages may quote tokens and URLs, so none is passed on.
	switch {
	case err == nil:
	case wire.failure != nil:
		return token{}, wire.failure
	case ctx.Err() != nil:
		return token{}, s.silence(fmt.Errorf("token service %s: %w", site(realm), context.Cause(ctx)))
	default:
		return token{}, s.nonsense("its token service %s gave no token", site(realm))
	}
	authorization, err := s.bearer(cmp.Or(issued.AccessToken, issued.Token), http.StatusBadGateway)
	lifetime := time.Duration(min(cmp.Or(max(issued.ExpiresIn, 0), defaultTokenSeconds), maxTokenSeconds)) * time.Second
	return token{authorization: authorization, renewAt: asked.Add(lifetime * 9 / 10)}, err
}

// bearer refuses a token that cannot be sent, which would otherwise look like an outage.
func (s source) bearer(value string, statusIfBad int) (string, error) {
	if len(value) > maxTokenSize || !httpguts.ValidHeaderFieldValue(value) {
		return "", oci.Errorf(statusIfBad, "UNAUTHORIZED", "%s: the token has control characters or more than %d bytes", s.label, maxTokenSize)
	}
	return "Bearer " + value, nil
}

func authenticator(login oci.Credential) authn.Authenticator {
	config := authn.AuthConfig{IdentityToken: login.IdentityToken}
	if login.Username != "" || login.Password != "" {
		config.Auth = basicValue(login) // the separate fields are dropped when either is empty
	}
	return authn.FromConfig(config)
}

// tokenWire carries one exchange, and keeps the reason for its failure.
type tokenWire struct {
	source  source
	realm   *url.URL
	failure error
}

func (w *tokenWire) RoundTrip(r *http.Request) (*http.Response, error) {
	w.failure = nil
	foreign := !sameSite(w.realm, r.URL)
	if foreign {
		if r.Body != nil && r.Body != http.NoBody {
			r.Body.Close()
			w.failure = w.source.nonsense("its token service redirects the login to %s", site(r.URL))
			return nil, w.failure
		}
		r.Header.Del("Authorization")
		r.Header.Del("Referer")
	}
	response, err := w.source.roundTrip(r)
	if err != nil {
		w.failure = w.source.silence(fmt.Errorf("token service %s: %w", site(r.URL), err))
		return nil, err
	}
	if response.StatusCode >= 400 {
		w.failure = w.source.refusal(r.Context(), reply{Response: response, foreign: foreign}, "a token", "UNAUTHORIZED")
		response.Body = http.NoBody
	} else if len(encodingsOf(response.Header)) > 0 {
		body, _, err := w.source.readDocument(reply{Response: response}, maxTokenDocument) // one that is cut off holds no token
		if err != nil {
			w.failure = err
			return nil, err
		}
		response.Body = io.NopCloser(bytes.NewReader(body))
	}
	return response, nil
}
