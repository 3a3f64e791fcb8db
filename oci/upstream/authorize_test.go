package upstream

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	tr "github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

func demand(w http.ResponseWriter, challenge string) {
	w.Header().Set("WWW-Authenticate", challenge)
	w.WriteHeader(http.StatusUnauthorized)
}

func TestRoundTripsAreAsFewAsCanBe(t *testing.T) {
	for quirks, want := range map[tr.Quirk][]int{0: {3, 1, 2, 2}, tr.Basic: {2, 1, 1, 1}} {
		up, client, repo := setUp(t, quirks)
		up.Push("c/d", "v1", image)
		up.Restrict("a/b", annCredential)
		cost := func(path string, credential oci.Credential) int {
			up.ResetCounts()
			_, _ = client.Resolve(t.Context(), ref.Repository{Registry: repo.Registry, Path: path}, credential, "v1")
			return up.Counts().Requests
		}
		assert.Equal(t, want, []int{cost("a/b", ann), cost("a/b", ann), cost("c/d", ann), cost("a/b", bob)},
			"first contact, again, a new repository, a refused login")
	}
}

func TestConcurrentFirstRequestsShareOneToken(t *testing.T) {
	up, client, repo := setUp(t, 0)
	var group errgroup.Group
	for range 20 {
		group.Go(func() error {
			_, err := client.Resolve(t.Context(), repo, ann, "v1")
			return err
		})
	}
	require.NoError(t, group.Wait())
	assert.Equal(t, 1, up.Counts().Tokens)
}

func TestRefusalsKeepTheirStatusAndAreNotRetried(t *testing.T) {
	for _, status := range []int{403, 404, 429, 500, 503} {
		up, client, repo := setUp(t, 0)
		_, err := client.Resolve(t.Context(), repo, ann, "v1")
		require.NoError(t, err)
		up.Fail(tr.Fault(status))
		// Ann has a token, so Bob's refusal comes from the token service.
		for _, credential := range []oci.Credential{ann, bob} {
			up.ResetCounts()
			_, err := client.Resolve(t.Context(), repo, credential, "v1")
			refusal, ok := errors.AsType[*oci.Error](err)
			require.True(t, ok, "%v", err)
			assert.Equal(t, status, refusal.Status)
			assert.Equal(t, time.Minute, refusal.RetryAfter)
			assert.Contains(t, refusal.Message, up.Address())
			if status >= 429 {
				assert.Equal(t, 1, up.Counts().Requests)
			}
		}
	}
}

func TestNoResponseIsNotARefusal(t *testing.T) {
	for _, fault := range []tr.Fault{tr.Down, tr.Hang} {
		up, client, repo := setUp(t, 0)
		_, err := client.Resolve(t.Context(), repo, ann, "v1")
		require.NoError(t, err)
		client.timeouts.header = 50 * time.Millisecond
		up.Fail(fault)
		for _, credential := range []oci.Credential{ann, bob} {
			_, err := client.Resolve(t.Context(), repo, credential, "v1")
			assert.ErrorContains(t, err, up.Address()+"/a/b cannot be reached")
			assert.Zero(t, oci.StatusOf(err))
		}
	}
}

func TestOneTenantsFailureDoesNotAffectAnother(t *testing.T) {
	for _, fault := range []tr.Fault{401, 429, 500, tr.Down, tr.Hang} {
		up, client, repo := setUp(t, 0)
		up.FailFor("bob:bobs-password", fault)
		for range 2 {
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			_, err := client.Resolve(ctx, repo, bob, "v1")
			cancel()
			require.Error(t, err)
			_, err = pull(t.Context(), client, repo, ann)
			require.NoError(t, err, "fault %d", fault)
		}
	}
}

func TestARevokedCredentialIsRefusedAndARestoredOneWorks(t *testing.T) {
	up, client, repo := setUp(t, 0)
	for _, tc := range []struct {
		logins []string
		want   int
	}{{[]string{annCredential}, 0}, {nil, 401}, {[]string{annCredential}, 0}} {
		up.Restrict("a/b", tc.logins...)
		_, err := client.Resolve(t.Context(), repo, ann, "v1")
		assert.Equal(t, tc.want, oci.StatusOf(err))
	}
}

func TestOtherKindsOfCredential(t *testing.T) {
	up, client, repo := setUp(t, 0)
	up.Restrict("a/b", "refresh-token", "token-as-user:")
	for _, credential := range []oci.Credential{{IdentityToken: "refresh-token"}, {Username: "token-as-user"}} {
		_, err := pull(t.Context(), client, repo, credential)
		assert.NoError(t, err)
	}
	client, repo = scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer ready-made" {
			demand(w, `Bearer realm="https://unused.invalid"`)
			return
		}
		sendManifest(w)
	})
	_, err := client.Resolve(t.Context(), repo, oci.Credential{RegistryToken: "ready-made"}, "v1")
	assert.NoError(t, err)
}

func TestARegistryThatChallengesOnlyAtItsRoot(t *testing.T) {
	client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if user, _, _ := r.BasicAuth(); user == "ann" {
			sendManifest(w)
		} else if r.URL.Path == "/v2/" {
			demand(w, "Basic")
		} else {
			http.NotFound(w, r)
		}
	})
	_, err := client.Resolve(t.Context(), repo, ann, "v1")
	assert.NoError(t, err)
}

func TestARealmForEachRepositoryOnAnotherHost(t *testing.T) {
	realms := script(t, func(w http.ResponseWriter, r *http.Request) {
		if name := r.URL.Path[1:]; r.FormValue("scope") == "repository:"+name+":pull" {
			fmt.Fprintf(w, `{"token": %q}`, name)
		} else {
			w.WriteHeader(http.StatusForbidden)
		}
	})
	client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if name := strings.Split(r.URL.Path, "/")[2]; r.Header.Get("Authorization") != "Bearer "+name {
			demand(w, fmt.Sprintf(`Bearer realm="http://%s/%s"`, realms, name))
			return
		}
		sendManifest(w)
	}, realms)
	for _, repo.Path = range []string{"one", "two", "one"} {
		_, err := client.Resolve(t.Context(), repo, ann, "v1")
		assert.NoError(t, err)
	}
}

func TestARedirectToASecondRegistryIsAnonymous(t *testing.T) {
	second := startRegistry(t, tr.Options{})
	client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if _, _, ok := r.BasicAuth(); !ok {
			demand(w, "Basic")
			return
		}
		http.Redirect(w, r, "http://"+second.Address()+r.URL.Path, http.StatusFound)
	}, second.Address())
	_, err := pull(t.Context(), client, repo, ann)
	require.NoError(t, err)

	second.Restrict("a/b", annCredential)
	_, err = client.Resolve(t.Context(), repo, ann, "v1")
	assert.Equal(t, http.StatusBadGateway, oci.StatusOf(err), "another host's 401 is no verdict on the login")
}

func TestATokenServiceCannotRedirectTheCredential(t *testing.T) {
	var leaked atomic.Bool
	elsewhere := script(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" || r.FormValue("refresh_token") != "" {
			leaked.Store(true)
		}
		fmt.Fprint(w, `{"token": "t"}`)
	})
	client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/token" {
			http.Redirect(w, r, "http://"+elsewhere, http.StatusTemporaryRedirect)
		} else {
			demand(w, `Bearer realm="http://`+r.Host+`/token"`)
		}
	}, elsewhere)
	for _, credential := range []oci.Credential{ann, {IdentityToken: "refresh-token"}} {
		_, err := client.Resolve(t.Context(), repo, credential, "v1")
		assert.Error(t, err)
	}
	assert.False(t, leaked.Load())
}

func TestErrorsHoldNoSecret(t *testing.T) {
	storage := script(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/cut" {
			panic(http.ErrAbortHandler)
		}
		http.Error(w, `{"errors": [{"message": "bad `+r.URL.RawQuery+`"}]}`, http.StatusForbidden)
	})
	redirect := func(location string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", location+"?signature=SECRET")
			w.WriteHeader(http.StatusFound)
		}
	}
	for want, handler := range map[string]http.HandlerFunc{
		"403 Forbidden":   redirect("http://" + storage + "/denied"),
		"its redirect to": redirect("http://" + storage + "/cut"),
		"valid Location":  redirect("http://[bad"),
		"more than 10":    redirect("/again"),
		"is not HTTPS":    redirect("ftp://" + storage),
		"gave no token": func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/token" {
				demand(w, `Bearer realm="http://`+r.Host+`/token"`)
			}
			fmt.Fprint(w, `{"refresh_token": "SECRET"}`)
		},
		"wrong: [hidden] ": func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, `{"errors": [{"message": "wrong: SECRET\nhttps://s/x?sig=SECRET2"}]}`, http.StatusBadRequest)
		},
	} {
		client, repo := scripted(t, handler, storage)
		_, err := client.OpenBlob(t.Context(), repo, oci.Credential{Username: "u", Password: "SECRET"}, image.Digest, 0)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "SECRET")
	}
}

func TestARefusalWhoseBodyNeverEndsIsStillARefusal(t *testing.T) {
	client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusForbidden)
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})
	client.timeouts.stall = time.Hour
	_, err := client.OpenBlob(t.Context(), repo, anonymous, image.Digest, 0)
	assert.Equal(t, http.StatusForbidden, oci.StatusOf(err))
}
