package notify

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
)

const (
	attemptTimeout = 10 * time.Second
	maxRetryAfter  = 5 * time.Minute
	minKeyLength   = 24
)

// statusError is a response other than 2xx.
type statusError struct {
	status     int
	retryAfter time.Duration
}

func (r statusError) Error() string {
	return fmt.Sprintf("the receiver answered %d %s", r.status, http.StatusText(r.status))
}

// permanent means that the receiver rejects this one notification, so retrying it would only hold up the next.
func (r statusError) permanent() bool {
	permanent := []int{http.StatusBadRequest, http.StatusConflict, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity}
	return slices.Contains(permanent, r.status)
}

// sender makes single attempts. Its errors never quote the URL's path, which is often a credential.
type sender struct {
	secrets   client.Reader
	namespace string

	transport *http.Transport
	builtFor  settings.Notifications
}

func (s *sender) close() {
	if s.transport != nil {
		s.transport.CloseIdleConnections()
	}
}

func (s *sender) send(ctx context.Context, target settings.Notifications, event cloudEvent) error {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	if err := s.configure(target); err != nil {
		return err
	}
	var secret corev1.Secret
	if err := s.secrets.Get(ctx, client.ObjectKey{Namespace: s.namespace, Name: target.SecretName}, &secret); err != nil {
		return fmt.Errorf("reading the Secret %s: %w", target.SecretName, err)
	}
	request, err := newRequest(ctx, cmp.Or(trimmed(secret.Data["url"]), target.URL), secret.Data, event)
	if err != nil {
		return err
	}
	// A transport, unlike a client, follows no redirect, so the credential goes only where the operator said.
	response, err := s.transport.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("calling %s: %w", request.URL.Host, err)
	}
	defer response.Body.Close()
	_, _ = io.CopyN(io.Discard, response.Body, 64<<10) // only so that the connection can be used again
	if response.StatusCode/100 == 2 {
		return nil
	}
	seconds, _ := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 16) // 0 if absent
	return statusError{response.StatusCode, min(time.Duration(seconds)*time.Second, maxRetryAfter)}
}

func (s *sender) configure(target settings.Notifications) error {
	if s.transport != nil && s.builtFor == target {
		return nil
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	if target.CABundle != "" && !roots.AppendCertsFromPEM([]byte(trimmed([]byte(target.CABundle)))) {
		return errors.New("notifications.caBundle has no PEM certificate")
	}
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}, IdleConnTimeout: time.Minute}
	if target.Proxy != "" {
		proxy, err := url.Parse(target.Proxy)
		if err != nil {
			return errors.New("notifications.proxy is not a URL")
		}
		transport.Proxy = http.ProxyURL(proxy)
	}
	s.close()
	s.transport = transport
	s.builtFor = target
	return nil
}

// newRequest signs as the Standard Webhooks specification does, so that its libraries can verify.
func newRequest(ctx context.Context, target string, secret map[string][]byte, event cloudEvent) (*http.Request, error) {
	keys, err := readKeys(trimmed(secret["secret"]))
	if err != nil {
		return nil, err
	}
	body, err := json.Marshal(event)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target, bytes.NewReader(body))
	if err != nil || request.URL.Host == "" || request.URL.Scheme != "http" && request.URL.Scheme != "https" {
		return nil, errors.New("there is no http or https URL; give notifications.url, or the key url in the Secret")
	}
	timestamp := strconv.FormatInt(time.Now().Unix(), 10)
	request.Header.Set("Content-Type", "application/cloudevents+json; charset=utf-8")
	request.Header.Set("User-Agent", "kuik-controller")
	request.Header.Set("Webhook-Id", event.ID)
	request.Header.Set("Webhook-Timestamp", timestamp)
	request.Header.Set("Webhook-Signature", sign(keys, event.ID, timestamp, body))
	if authorization := trimmed(secret["authorization"]); authorization != "" {
		request.Header.Set("Authorization", authorization)
	} else if user := request.URL.User; user != nil {
		password, _ := user.Password()
		request.SetBasicAuth(user.Username(), password)
	}
	return request, nil
}

func sign(keys [][]byte, id, timestamp string, body []byte) string {
	signatures := make([]string, len(keys))
	for i, key := range keys {
		mac := hmac.New(sha256.New, key)
		fmt.Fprintf(mac, "%s.%s.%s", id, timestamp, body)
		signatures[i] = "v1," + base64.StdEncoding.EncodeToString(mac.Sum(nil))
	}
	return strings.Join(signatures, " ")
}

// readKeys reads one signing key from each line. Signing with several lets the receiver rotate its key without missing any notification.
func readKeys(lines string) ([][]byte, error) {
	var keys [][]byte
	for line := range strings.Lines(lines) {
		line = strings.TrimSpace(line)
		if line == "" {
			continue
		}
		key := []byte(line)
		if encoded, standard := strings.CutPrefix(line, "whsec_"); standard {
			var err error
			key, err = base64.StdEncoding.DecodeString(encoded)
			if err != nil {
				return nil, errors.New("a signing key begins with whsec_ and does not go on in base64")
			}
		}
		if len(key) < minKeyLength {
			return nil, fmt.Errorf("a signing key is too short; give at least %d bytes", minKeyLength)
		}
		keys = append(keys, key)
	}
	if len(keys) == 0 {
		return nil, errors.New(`the notifications' Secret has no signing key; give one under the key "secret"`)
	}
	return keys, nil
}

// trimmed removes the byte order mark and the line ends that an editor may have saved with a value.
func trimmed(saved []byte) string {
	return strings.TrimSpace(strings.TrimPrefix(string(saved), "\ufeff"))
}
