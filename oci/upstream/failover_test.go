package upstream

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	tr "github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

// mirrored returns a client whose one mirror has the image too.
func mirrored(t *testing.T) (up *tr.Registry, mirror *tr.Front, client *Client) {
	up, mirror = startRegistry(t, tr.Options{}), newFront(t, startRegistry(t, tr.Options{}))
	client = newClient(t, Config{Insecure: []string{up.Address()}, Mirrors: []string{up.Address() + "=http://" + mirror.Address()}})
	return up, mirror, client
}

// sendsPart declares the whole of content, sends its start, and goes on with then.
func sendsPart(content []byte, length int, then http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(len(content)))
		_, _ = w.Write(content[:length])
		w.(http.Flusher).Flush()
		then(w, r)
	}
}

func mirrorFaults(content []byte) map[string]http.HandlerFunc {
	end := func(http.ResponseWriter, *http.Request) {}
	return map[string]http.HandlerFunc{
		"hangs":           hang,
		"no bytes":        sendsPart(content, 0, end),
		"stalls at once":  sendsPart(content, 0, hang),
		"cut":             sendsPart(content, len(content)/2, end),
		"stalls":          sendsPart(content, len(content)/2, hang),
		"wrong size":      sendsPart(content[:len(content)-1], len(content)-1, end),
		"ends well early": page(200, "application/octet-stream", string(content[:len(content)/2])),
		"page":            page(200, "text/html", "<p>Sign in</p>"),
		"error":           page(500, "text/plain", ""),
	}
}

func TestAFailingMirrorIsSkipped(t *testing.T) {
	for kind, blob := range map[string]tr.Blob{"blobs": image.Largest, "manifests": image.Top()} {
		for name, fault := range mirrorFaults(blob.Bytes()) {
			t.Run(kind+" "+name, func(t *testing.T) {
				up, mirror, client := mirrored(t)
				client.timeouts.nextHost, client.timeouts.mirrorStall = 50*time.Millisecond, 50*time.Millisecond
				mirror.Intercept("GET /v2/a/b/"+kind+"/", fault)
				read := func() ([]byte, error) { return readSized(t, client, repoAt(up.Address()), blob, 0) }
				if kind == "manifests" {
					read = func() ([]byte, error) {
						found, err := client.GetManifest(t.Context(), repoAt(up.Address()), anonymous, blob.Digest.String())
						return found.Body, err
					}
				}
				got, err := read()
				require.NoError(t, err)
				assert.True(t, bytes.Equal(blob.Bytes(), got))

				up.Close()
				client.timeouts.header, client.timeouts.stall = 100*time.Millisecond, 100*time.Millisecond
				_, err = read()
				assert.ErrorContains(t, err, "mirror "+mirror.Address())
			})
		}
	}
}

func TestASlowMirrorStillServesWhenNothingElseDoes(t *testing.T) {
	up, mirror, client := mirrored(t)
	client.timeouts.nextHost = time.Millisecond
	up.Fail(tr.Hang)
	mirror.Intercept("/manifests/", func(w http.ResponseWriter, _ *http.Request) {
		assert.Eventually(t, func() bool { return up.Counts().Requests > 0 }, time.Minute, time.Millisecond)
		sendManifest(w)
	})
	_, err := client.Resolve(t.Context(), repoAt(up.Address()), anonymous, "v1")
	assert.NoError(t, err)
}

func TestAMirrorThatSentAWrongBlobIsAskedLast(t *testing.T) {
	up, mirror, client := mirrored(t)
	blob := image.Largest
	mirror.Intercept("/blobs/", sendsPart(make([]byte, blob.Size), int(blob.Size), hang))
	body, err := client.OpenSizedBlob(t.Context(), repoAt(up.Address()), anonymous, blob.Digest, blob.Size, 0)
	require.NoError(t, err)
	_, err = io.Copy(io.Discard, body)
	require.NoError(t, err)
	body.Close()
	mirrors, registry := body.Reject()
	assert.Equal(t, []string{"mirror " + mirror.Address() + "/a/b"}, mirrors)
	assert.False(t, registry)
	got, err := readSized(t, client, repoAt(up.Address()), blob, 0)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(blob.Bytes(), got))
}

func TestAHostsRefusalCountsWhenTheServerHasNoAnswer(t *testing.T) {
	for name, fault := range map[string]http.HandlerFunc{
		"down":  func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"page":  page(200, "text/html", "<p>Welcome</p>"),
		"error": page(503, "text/plain", ""),
	} {
		t.Run(name, func(t *testing.T) {
			host, server, repo := startRegistry(t, tr.Options{}), script(t, fault), repoAt("registry.example")
			host.Restrict("a/b", annCredential)
			client := withHosts(t, Host{URL: at("http", host.Address())}, Host{URL: at("http", server)})
			statusFor := func(client *Client, credential oci.Credential, tag string) int {
				_, err := client.Resolve(t.Context(), repo, credential, tag)
				require.Error(t, err)
				return oci.StatusOf(err)
			}
			outage := []int{0, 502, 503}
			assert.Equal(t, 401, statusFor(client, bob, "v1"))
			assert.Equal(t, 404, statusFor(client, ann, "typo"))
			assert.Contains(t, outage, statusFor(client, anonymous, "v1"), "a host that wants a credential says nothing of the image")

			operators := newClient(t, Config{
				Mirrors: []string{"registry.example=http://" + host.Address()}, Hosts: func(string) []Host { return []Host{{URL: at("http", server)}} },
			})
			assert.Contains(t, outage, statusFor(operators, bob, "v1"), "it was not sent the credential")
			neverAsks := withHosts(t, Host{URL: at("http", script(t, page(403, "text/plain", "")))}, Host{URL: at("http", server)})
			assert.Contains(t, outage, statusFor(neverAsks, bob, "v1"), "it did not ask for the credential")

			host.Fail(http.StatusTooManyRequests)
			_, err := client.Resolve(t.Context(), repo, ann, "v1")
			var refusal *oci.Error
			require.ErrorAs(t, err, &refusal)
			assert.Equal(t, time.Minute, refusal.RetryAfter)
		})
	}
}

func TestTheServerOverrulesAHost(t *testing.T) {
	host, server := startRegistry(t, tr.Options{}), startRegistry(t, tr.Options{})
	host.Restrict("a/b", annCredential)
	client := withHosts(t, Host{URL: at("http", host.Address())}, Host{URL: at("http", server.Address())})
	_, err := pull(t.Context(), client, repoAt("registry.example"), bob)
	require.NoError(t, err)
	_, err = client.Resolve(t.Context(), repoAt("registry.example"), bob, "typo")
	assert.Equal(t, http.StatusNotFound, oci.StatusOf(err))
}

func TestAWatchEndsTheWaitForAServerThatHangs(t *testing.T) {
	host := startRegistry(t, tr.Options{})
	host.Restrict("a/b", annCredential)
	watch := NewRefusalWatch()
	server := script(t, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, http.StatusUnauthorized, oci.StatusOf(watch.Refusal()))
		watch.Settle()
		hang(w, r)
	})
	client := withHosts(t, Host{URL: at("http", host.Address())}, Host{URL: at("http", server)})
	client.timeouts.header = time.Hour
	ctx, cancel := context.WithTimeout(watch.Attach(t.Context()), time.Minute)
	defer cancel()
	_, err := client.Resolve(ctx, repoAt("registry.example"), bob, "v1")
	assert.Equal(t, http.StatusUnauthorized, oci.StatusOf(err))
	assert.NoError(t, ctx.Err())
}

func TestAHostsQuotaIsShown(t *testing.T) {
	host := script(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Ratelimit-Remaining", "7;w=60")
		sendManifest(w)
	})
	client := withHosts(t, Host{URL: at("http", host)}, Host{})
	_, err := client.Resolve(t.Context(), repoAt("registry.example"), ann, "v1")
	require.NoError(t, err)
	limit, _ := client.RateLimit("registry.example")
	assert.EqualValues(t, 7, limit.Remaining)
}

func TestContainerdsExampleAsksDockerHubOnce(t *testing.T) {
	route := withHosts(t, Host{URL: at("https", "registry-1.docker.io")}, Host{URL: at("https", "docker.io")}).node.lookup("docker.io")
	assert.Equal(t, "registry-1.docker.io", route.server.state.host)
	assert.Empty(t, route.mirrors)
}
