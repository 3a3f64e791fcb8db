//go:build e2e

package fleet

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	jsonpatch "github.com/evanphx/json-patch/v5"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admission/v1"
	admissionregistrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/surface"
)

// notificationReceiver keeps the latest notification of each type and subject.
type notificationReceiver struct {
	url string

	mu       sync.Mutex
	received map[string]notification
}

type notification struct {
	header http.Header
	body   []byte
}

func startNotificationReceiver(t *testing.T) *notificationReceiver {
	r := &notificationReceiver{received: map[string]notification{}}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		var event struct{ Type, Subject string }
		body, err := io.ReadAll(request.Body)
		if err != nil || json.Unmarshal(body, &event) != nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.received[event.Type+" "+event.Subject] = notification{header: request.Header, body: body}
	}))
	t.Cleanup(server.Close)
	r.url = server.URL
	return r
}

func (r *notificationReceiver) await(t *testing.T, eventType, subject string) (found notification) {
	t.Helper()
	await(t, func(context.Context) error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if found = r.received[eventType+" "+subject]; found.body == nil {
			return fmt.Errorf("none of the %d notifications is %s about %s", len(r.received), eventType, subject)
		}
		return nil
	})
	return found
}

// observeHub records what the hub's controller sends and serves. paths are those to try as routes.
func (f *mixedFleet) observeHub(t *testing.T, round string, paths []string) surface.Surface {
	found, at := surface.Surface{}, f.hub.controllerAddress(0)

	require.NoError(t, f.hub.apply(setText(round+"-absent", fmt.Sprintf("{images: [%s/shop/%s:absent]}", registry, round))))
	warning := f.receiver.await(t, "io.kuik-mesh.FetchFailed", "ImageSet/shop/"+round+"-absent")
	require.NoError(t, found.AddJSON("a notification", warning.body))
	for key := range warning.header {
		found["header "+key+" of a notification"] = ""
	}

	plain, webhook := httpClient(nil), f.hub.webhookClient(t)
	recordRewrittenPod(t, found, webhook, "https://"+at+webhookPort+"/pods")
	require.NoError(t, found.AddRoutes(t.Context(), "the webhook", webhook, "https://"+at+webhookPort, paths))
	require.NoError(t, found.AddRoutes(t.Context(), "the health port", plain, "http://"+at+healthPort, paths))
	require.NoError(t, found.AddRoutes(t.Context(), "the hub", f.strangerClient(t), "https://"+at+hubPort, paths))

	response, err := plain.Get("http://" + at + metricsPort + "/metrics")
	require.NoError(t, err)
	defer response.Body.Close()
	scrape, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.NoError(t, found.AddMetrics(string(scrape)))
	require.Contains(t, found, "metric kuik_admission_duration_seconds, type")
	return found
}

func httpClient(config *tls.Config) *http.Client {
	return &http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}, Timeout: waitTimeout}
}

// webhookClient trusts the webhook as the API server would, which cannot reach it here for lack of a Service network.
func (c *cluster) webhookClient(t *testing.T) *http.Client {
	roots := x509.NewCertPool()
	await(t, func(ctx context.Context) error {
		var configuration admissionregistrationv1.MutatingWebhookConfiguration
		err := c.Get(ctx, client.ObjectKey{Name: "kuik-mesh"}, &configuration)
		if err == nil && !roots.AppendCertsFromPEM(configuration.Webhooks[0].ClientConfig.CABundle) {
			return errors.New("the webhook has no CA bundle")
		}
		return err
	})
	return httpClient(&tls.Config{RootCAs: roots, ServerName: "kuik-mesh-webhook." + system + ".svc"})
}

// strangerClient calls the hub as a cluster that has not joined.
func (f *mixedFleet) strangerClient(t *testing.T) *http.Client {
	identity, err := link.NewIdentity(link.NewKey(), "rome")
	require.NoError(t, err)
	// The hub's certificate is self-signed and has no address, so it has no chain to verify.
	return httpClient(&tls.Config{Certificates: identity.ServerTLS().Certificates, InsecureSkipVerify: true})
}

// recordRewrittenPod records the image name and the annotations that the webhook gives a new pod.
func recordRewrittenPod(t *testing.T, found surface.Surface, webhook *http.Client, url string) {
	const (
		image  = registry + "/shop/first:v1"
		pod    = `{"metadata": {"namespace": "shop", "name": "app"}, "spec": {"containers": [{"name": "app", "image": "` + image + `"}]}}`
		review = `{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
			"uid": "1", "kind": {"version": "v1", "kind": "Pod"}, "operation": "CREATE", "namespace": "shop", "object": ` + pod + `}}`
	)
	var admitted corev1.Pod
	await(t, func(context.Context) error {
		response, err := webhook.Post(url, "application/json", strings.NewReader(review))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		var answer admissionv1.AdmissionReview
		if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
			return err
		}
		patch, err := jsonpatch.DecodePatch(answer.Response.Patch)
		if err != nil {
			return err
		}
		patched, err := patch.Apply([]byte(pod))
		if err != nil {
			return err
		}
		admitted = corev1.Pod{}
		if err := json.Unmarshal(patched, &admitted); err != nil || admitted.Spec.Containers[0].Image != image {
			return err
		}
		return fmt.Errorf("the pod keeps its image: %s", patched)
	})
	found["image of a rewritten pod"] = admitted.Spec.Containers[0].Image
	for key, value := range admitted.Annotations {
		found["annotation "+key+" of a rewritten pod"] = value
	}
}
