package notify

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
)

const key = "a signing key of sufficient length"

// secretReader answers with the same data for every Secret, and has no other object.
type secretReader struct {
	client.Reader
	data map[string][]byte
}

func (r secretReader) Get(_ context.Context, _ client.ObjectKey, into client.Object, _ ...client.GetOption) error {
	secret, ok := into.(*corev1.Secret)
	if !ok {
		return errors.New("not found")
	}
	secret.Data = r.data
	return nil
}

func newNotifier(t *testing.T, target settings.Notifications, secret map[string][]byte) (*Notifier, *events.FakeRecorder) {
	text, err := json.Marshal(target)
	require.NoError(t, err)
	store := &settings.Store{Cache: secretReader{}}
	require.NoError(t, store.Set("endpoint: localhost:7439\nnotifications: "+string(text)))
	recorder := events.NewFakeRecorder(3 * queueLength)
	return New(Config{
		Events: recorder, Scheme: scheme.Scheme, Settings: store, Secrets: secretReader{data: secret}, Log: slog.New(slog.DiscardHandler),
	}), recorder
}

func raise(n *Notifier, severity, message string) {
	n.Eventf(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "app"}}, nil, severity, "Rescued", "Test", "%s", message)
}

// The example that the libraries of Standard Webhooks test themselves with.
func TestSignatureIsTheStandardOne(t *testing.T) {
	keys, err := readKeys("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw\r\n")
	require.NoError(t, err)
	signature := sign(keys, "msg_p5jXN8AQM9LWM0D4loKWxJek", "1614265330", []byte(`{"test": 2432232314}`))
	assert.Equal(t, "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=", signature)
}

func TestDeliveryOverTLS(t *testing.T) {
	got := make(chan cloudEvent, 1)
	server := httptest.NewTLSServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var event cloudEvent
		assert.NoError(t, json.Unmarshal(body, &event))
		assert.Equal(t, "/token", r.URL.Path)
		assert.Equal(t, "Bearer abc", r.Header.Get("Authorization"))
		assert.Equal(t, event.ID, r.Header.Get("Webhook-Id"))
		signature := sign([][]byte{[]byte(key), []byte(key + "2")}, event.ID, r.Header.Get("Webhook-Timestamp"), body)
		assert.Equal(t, signature, r.Header.Get("Webhook-Signature"))
		got <- event
	}))
	defer server.Close()
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	target := settings.Notifications{SecretName: "s", Source: "paris", CABundle: string(ca), WarningsOnly: true}
	n, recorder := newNotifier(t, target, map[string][]byte{
		"secret":        []byte("\ufeff" + key + "\r\n\r\n" + key + "2\n"),
		"url":           []byte(server.URL + "/token\n"),
		"authorization": []byte("Bearer abc\n"),
	})
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	raise(n, "Normal", "left out")
	raise(n, "Warning", "100% \"odd\"\n")
	var event cloudEvent
	go func() { event = <-got; stop() }()
	require.NoError(t, n.Run(ctx))
	assert.Equal(t, []string{"1.0", "paris", "io.kuik-mesh.Rescued", "Pod/shop/app", "100% \"odd\"\n"},
		[]string{event.SpecVersion, event.Source, event.Type, event.Subject, event.Data.Message})
	assert.NotEmpty(t, event.Data.Cure)
	assert.Len(t, recorder.Events, 2)
}

func TestFailuresNameTheCauseAndNoCredential(t *testing.T) {
	var calls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		if r.URL.Host != "" { // only a proxy is given the host
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		w.Header().Set("Retry-After", "7")
		http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
	}))
	defer server.Close()
	untrusted := httptest.NewUnstartedServer(nil)
	untrusted.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	untrusted.StartTLS()
	defer untrusted.Close()
	send := func(target settings.Notifications, signingKey string) error {
		s := sender{secrets: secretReader{data: map[string][]byte{"secret": []byte(signingKey)}}}
		defer s.close()
		return s.send(t.Context(), target, cloudEvent{})
	}
	assert.Equal(t, statusError{http.StatusTemporaryRedirect, 7 * time.Second}, send(settings.Notifications{URL: server.URL}, key))
	assert.EqualValues(t, 1, calls.Load(), "a redirect is not followed")
	for want, err := range map[string]error{
		"502":                send(settings.Notifications{URL: server.URL + "/hidden", Proxy: server.URL}, key),
		"certificate":        send(settings.Notifications{URL: strings.Replace(untrusted.URL, "//", "//u:hidden@", 1) + "/hidden"}, key),
		"no http or https":   send(settings.Notifications{URL: "://hidden"}, key),
		"no PEM certificate": send(settings.Notifications{URL: server.URL, CABundle: "ca.pem"}, key),
		"no signing key":     send(settings.Notifications{URL: server.URL}, "\n"),
		"too short":          send(settings.Notifications{URL: server.URL}, "hidden"),
		"base64":             send(settings.Notifications{URL: server.URL}, "whsec_hidden!"),
	} {
		if assert.ErrorContains(t, err, want) {
			assert.NotContains(t, err.Error(), "hidden")
		}
	}
}

func TestRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, recorder := newNotifier(t, settings.Notifications{SecretName: "s"}, nil)
		began := time.Now()
		attempts := map[string][]time.Duration{}
		go n.run(t.Context(), func(_ context.Context, _ settings.Notifications, event cloudEvent) error {
			name := event.Data.Message
			attempts[name] = append(attempts[name], time.Since(began)/time.Second)
			switch {
			case name == "flaky" && len(attempts[name]) < 4, name == "hopeless":
				return errors.New("down")
			case name == "limited" && len(attempts[name]) < 2:
				return statusError{http.StatusTooManyRequests, 30 * time.Second}
			case name == "malformed":
				return statusError{status: http.StatusBadRequest}
			}
			return nil
		})
		for _, name := range strings.Fields("flaky flaky limited malformed hopeless") {
			raise(n, "Warning", name)
		}
		time.Sleep(maxAge - time.Minute)
		raise(n, "Warning", "later")
		time.Sleep(time.Hour)
		synctest.Wait()
		assert.Less(t, len(attempts["hopeless"]), 70)
		delete(attempts, "hopeless")
		assert.Equal(t, map[string][]time.Duration{"flaky": {0, 1, 3, 7}, "limited": {7, 37}, "malformed": {37}, "later": {3640}}, attempts)
		var warnings []string
		for len(recorder.Events) > 0 {
			if event := <-recorder.Events; strings.Contains(event, "NotificationsFailing") {
				warnings = append(warnings, event)
			}
		}
		assert.Equal(t, []string{
			"Warning NotificationsFailing the receiver answered 400 Bad Request", "Warning NotificationsFailing down",
		}, warnings)
	})
}

func TestTheQueue(t *testing.T) {
	off, _ := newNotifier(t, settings.Notifications{}, nil)
	raise(off, "Warning", "w")
	assert.Empty(t, off.queue)

	n, _ := newNotifier(t, settings.Notifications{SecretName: "s"}, nil)
	for _, severity := range strings.Fields("Warning Warning Normal Warning") {
		raise(n, severity, "w")
	}
	assert.Len(t, n.queue, 3, "a repeated warning is dropped unless a Normal Event came between")
	for i := range 2 * queueLength {
		raise(n, "Normal", fmt.Sprint(i))
	}
	require.Len(t, n.queue, queueLength)
	oldest := []string{n.queue[0].Data.Message, n.queue[1].Data.Message, n.queue[2].Data.Message}
	assert.Equal(t, []string{"w", "w", "1002"}, oldest, "warnings are dropped last")
}
