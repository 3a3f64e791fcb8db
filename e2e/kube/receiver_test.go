//go:build e2e

package kube

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
)

type notification struct{ SpecVersion, ID, Source, Type, Subject string }

// receiver takes notifications, and turns the first attempt away.
type receiver struct {
	url, secret string

	mu       sync.Mutex
	attempts []notification
}

func (c *cluster) receiveNotifications(t testing.TB) *receiver {
	t.Helper()
	key, r := strings.Repeat(unique(), 4), &receiver{secret: "hooks-" + unique()}
	must(t, "kubectl", "create", "secret", "generic", r.secret, "-n", system, "--from-literal=secret="+key)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		var got notification
		assert.NoError(t, json.Unmarshal(body, &got))
		assert.Equal(t, []string{"1.0", "e2e", "application/cloudevents+json; charset=utf-8"}, []string{got.SpecVersion, got.Source, request.Header.Get("Content-Type")})
		mac := hmac.New(sha256.New, []byte(key))
		fmt.Fprintf(mac, "%s.%s.%s", request.Header.Get("Webhook-Id"), request.Header.Get("Webhook-Timestamp"), body)
		assert.Equal(t, "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)), request.Header.Get("Webhook-Signature"))
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.attempts = append(r.attempts, got); len(r.attempts) == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	// Pods have no route out of the testbed, so it listens on the control plane's host.
	host, err := os.Open("/run/netns/tb-cp")
	require.NoError(t, err)
	defer host.Close()
	require.NoError(t, server.Listener.Close())
	require.NoError(t, netlab.InNamespace(host, func() (err error) {
		server.Listener, err = net.Listen("tcp", "198.18.0.1:0")
		return err
	}))
	server.Start()
	t.Cleanup(server.Close)
	r.url = server.URL
	return r
}

func (r *receiver) await(t testing.TB, kind, subject string) {
	t.Helper()
	eventually(t, waitTimeout, func(context.Context) error {
		r.mu.Lock()
		defer r.mu.Unlock()
		accepted := r.attempts[min(1, len(r.attempts)):]
		return expect(slices.ContainsFunc(accepted, func(n notification) bool { return n.Type == kind && n.Subject == subject }),
			"no %s about %s is among %v", kind, subject, accepted)
	})
}

func (r *receiver) retried() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Contains(r.attempts[1:], r.attempts[0])
}
