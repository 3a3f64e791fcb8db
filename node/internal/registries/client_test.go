package registries_test

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

const (
	alice = "alice:secret"
	bob   = "bob:secret"
)

func requestAs(client *registries.Client, caller string) registries.Request {
	repo := nodetest.Repository()
	return registries.Request{Repo: repo, Credentials: client.Credentials(repo, nodetest.Credential(caller))}
}

// writeDockerConfig gives the peer a credential of its own.
func writeDockerConfig(t *testing.T, path, credential string) {
	t.Helper()
	config := fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, nodetest.Registry, base64.StdEncoding.EncodeToString([]byte(credential)))
	require.NoError(t, os.WriteFile(path, []byte(config), 0o600))
}

// send makes a request that only bob is accepted for. It returns the credentials that were sent, other than the anonymous one.
func send(t *testing.T, client *registries.Client, request registries.Request) (sent []string, _ registries.Result) {
	t.Helper()
	_, result := registries.Do(t.Context(), client, request, func(as oci.Credential) (struct{}, error) {
		if !as.Anonymous() {
			sent = append(sent, as.Username+":"+as.Password)
		}
		if as == nodetest.Credential(bob) {
			return struct{}{}, nil
		}
		return struct{}{}, oci.Errorf(http.StatusUnauthorized, "UNAUTHORIZED", "only bob may pull")
	})
	return sent, result
}

func TestBackgroundRequestsSendARejectedCredentialEverLessOftenButAPullSendsItAtOnce(t *testing.T) {
	for whose, credentials := range map[string]struct{ caller, own string }{
		"the caller's":   {caller: alice},
		"the peer's own": {own: alice},
	} {
		t.Run(whose, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				var path string
				if credentials.own != "" {
					path = filepath.Join(t.TempDir(), "config.json")
					writeDockerConfig(t, path, credentials.own)
				}
				client := c.NewRegistries(path)
				foreground := requestAs(client, credentials.caller)
				background := foreground
				background.Background = true

				var sentAt []int
				for minute := range 3 * 24 * 60 {
					sent, result := send(t, client, background)
					require.Equal(t, registries.Rejected, registries.KindOf(result.Err), "the rejection is still reported")
					if len(sent) > 0 {
						sentAt = append(sentAt, minute)
					}
					time.Sleep(time.Minute)
				}
				assert.Equal(t, []int{0, 1, 5, 25, 125, 625, 625 + 24*60, 625 + 48*60}, sentAt)
				sent, _ := send(t, client, foreground)
				assert.Equal(t, []string{alice}, sent, "for a pull")
			})
		})
	}
}

func TestAChangedSecretIsTriedAtOnceInTheBackground(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		c.Push("v1", nodetest.NewImage(1))
		c.Upstream.Restrict(nodetest.Path, "alice:renewed-secret")
		path := filepath.Join(t.TempDir(), "config.json")
		writeDockerConfig(t, path, alice)
		client := c.NewRegistries(path)
		resolveInBackground := func() error {
			request := requestAs(client, "")
			request.Background = true
			_, result := client.Resolve(t.Context(), request, "v1")
			return result.Err
		}
		require.Equal(t, registries.Rejected, registries.KindOf(resolveInBackground()))

		writeDockerConfig(t, path, "alice:renewed-secret")
		time.Sleep(time.Minute) // the file is read again
		assert.NoError(t, resolveInBackground())
	})
}

func TestBackgroundRequestsUseACredentialAgainOnceAPullHasSucceededWithIt(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		c.Push("v1", nodetest.NewImage(1))
		client := c.NewRegistries("")
		request := requestAs(client, alice)
		c.Upstream.Restrict(nodetest.Path, bob)
		_, result := client.Resolve(t.Context(), request, "v1")
		require.Equal(t, registries.Rejected, registries.KindOf(result.Err))
		c.Upstream.Restrict(nodetest.Path, alice)
		_, result = client.Resolve(t.Context(), request, "v1")
		require.NoError(t, result.Err)

		request.Background = true
		_, result = client.Resolve(t.Context(), request, "v1")
		assert.NoError(t, result.Err)
	})
}

func TestThePeersOwnCredentialIsTriedAfterTheCallers(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		path := filepath.Join(t.TempDir(), "config.json")
		writeDockerConfig(t, path, bob)
		client := c.NewRegistries(path)
		sent, result := send(t, client, requestAs(client, alice))
		assert.Equal(t, []string{alice, bob}, sent)
		require.NoError(t, result.Err)
		assert.False(t, result.Accepted.FromCaller())
		require.Len(t, result.Failures, 1)
		assert.True(t, result.Failures[0].Credential.FromCaller())
	})
}

func TestNoFurtherCredentialIsSentAfterNoResponseOrARefusalOfTheImage(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		client := c.NewRegistries("")
		request := requestAs(client, alice)
		request.Credentials = append(request.Credentials, registries.AnonymousOnly()...)
		for _, failure := range []error{io.ErrUnexpectedEOF, oci.Errorf(http.StatusUnavailableForLegalReasons, "DENIED", "blocked")} {
			tries := 0
			_, result := registries.Do(t.Context(), client, request, func(oci.Credential) (struct{}, error) {
				tries++
				return struct{}{}, failure
			})
			assert.Equal(t, 1, tries, failure)
			assert.Equal(t, registries.Failed(request.Credentials, failure), result)
		}
	})
}

func TestARateLimitPausesOnlyOptionalRequestsWithThatCredential(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		c.Push("v1", nodetest.NewImage(1))
		client := c.NewRegistries("")
		status := func(caller string, optional bool) int {
			request := requestAs(client, caller)
			request.Optional = optional
			_, result := client.Resolve(t.Context(), request, "v1")
			return oci.StatusOf(result.Err)
		}
		limitOnce := func() {
			c.Upstream.Fail(http.StatusTooManyRequests) // with Retry-After: 60
			require.Equal(t, http.StatusTooManyRequests, status(alice, true))
			c.Upstream.Fail(testregistry.Healthy)
		}

		limitOnce()
		time.Sleep(55 * time.Second)
		assert.Equal(t, http.StatusTooManyRequests, status(alice, true))
		assert.Zero(t, status(bob, true))
		time.Sleep(10 * time.Second)
		assert.Zero(t, status(alice, true))

		limitOnce()
		assert.Zero(t, status(alice, false))
	})
}

func TestOnlyAnOutageCountsAgainstARegistrysHealth(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		client := c.NewRegistries("")
		for fault, failing := range map[testregistry.Fault]bool{testregistry.Down: true, 500: true, 429: true, 403: false, 404: false} {
			c.Upstream.Fail(fault)
			client.Resolve(t.Context(), requestAs(client, ""), "v1")
			require.Len(t, client.Health(), 1)
			assert.Equal(t, failing, client.Health()[0].Failure != "", fault)
			assert.Equal(t, fault == 429, client.Health()[0].RateLimited, fault)
		}
	})
}

func TestACancelledRequestSaysNothingAboutTheRegistry(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		client := c.NewRegistries("")
		c.Upstream.Fail(testregistry.Hang)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, result := client.Resolve(ctx, requestAs(client, ""), "v1")
		require.Error(t, result.Err)
		assert.Empty(t, client.Health())
	})
}
