package upstream

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Stage is how far a connection to a registry got.
type Stage uint8

// The stages, in order.
const (
	AtProxy Stage = iota
	AtName
	AtConnection
	AtCertificate
	Answered
)

// Way is the result of probing one host: a registry or one of its mirrors.
type Way struct {
	// Host is the name of the registry or the mirror.
	Host   string
	Mirror bool
	// Proxy is empty for a direct connection. It contains no credential.
	Proxy string
	// Stage is where Err happened.
	Stage Stage
	Err   error
	// Certificate is nil over plain HTTP. Unverified is set for an insecure registry.
	Certificate *x509.Certificate
	Unverified  bool
	// Date is the response's Date header, or zero if there was none.
	Date time.Time
}

// Probe requests /v2/ anonymously from each of a registry's mirrors, and then from the registry. The timeout applies to
// each.
func (c *Client) Probe(ctx context.Context, registry string, timeout time.Duration) []Way {
	c.network.closeIdle() // an old connection would hide a new firewall or certificate
	c.node.closeIdle()
	var ways []Way
	for _, m := range c.mirrorsOf(registry) {
		way := c.probe(ctx, repoClient{client: c, state: m.state}, timeout)
		way.Mirror = true
		ways = append(ways, way)
	}
	return append(ways, c.probe(ctx, c.registryClient(ref.Repository{Registry: registry}, oci.Credential{}), timeout))
}

func (c *Client) probe(ctx context.Context, rc repoClient, timeout time.Duration) Way {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer within %s", timeout))
	defer cancel()
	way := Way{Host: rc.state.host, Unverified: rc.state.insecure}
	scheme := "https"
	response, err := rc.firstHop(ctx, rc.pingRequest(), "") //nolint:bodyclose // discarded below
	if rc.state.plainOnly || err == nil && response.TLS == nil {
		scheme = "http"
	}
	if proxy, _ := c.network.standard.Proxy(&http.Request{URL: &url.URL{Scheme: scheme, Host: way.Host}}); proxy != nil {
		way.Proxy = site(proxy)
	}
	if err != nil {
		way.Stage = stageOf(err)
		way.Err = err
		if refused, ok := errors.AsType[*tls.CertificateVerificationError](err); ok && len(refused.UnverifiedCertificates) > 0 {
			way.Certificate = refused.UnverifiedCertificates[0]
		}
		return way
	}
	defer apiResponse{Response: response}.discard()
	way.Stage = Answered
	way.Date, _ = http.ParseTime(response.Header.Get("Date")) // it is optional
	if response.TLS != nil && len(response.TLS.PeerCertificates) > 0 {
		way.Certificate = response.TLS.PeerCertificates[0]
	}
	if response.StatusCode == http.StatusProxyAuthRequired {
		way.Stage = AtProxy
		way.Err = proxyRefusal(response.StatusCode)
	}
	// Other statuses are accepted: a registry of static files may have nothing at its root, and one that responds with
	// 5xx is still reachable.
	servesPage := isHTML(response.Header) && (response.StatusCode == http.StatusOK || response.StatusCode == http.StatusForbidden)
	if (servesPage || isRedirect(response.StatusCode)) && !hasRegistryHeaders(response.Header) && !rc.isRegistry(ctx) {
		way.Err = fmt.Errorf("%s is answered by something that is not a registry, with status %d", rc.api(""), response.StatusCode)
	}
	return way
}

// proxyRefusal is the status with which a proxy refused to connect.
type proxyRefusal int

func (p proxyRefusal) Error() string {
	return strings.TrimSpace(fmt.Sprintf("the proxy answers %d %s", int(p), http.StatusText(int(p))))
}

func refuseUnlessConnected(_ context.Context, _ *url.URL, _ *http.Request, response *http.Response) error {
	if response.StatusCode != http.StatusOK {
		return proxyRefusal(response.StatusCode)
	}
	return nil
}

func stageOf(err error) Stage {
	operation, _ := errors.AsType[*net.OpError](err)
	operation = cmp.Or(operation, &net.OpError{})
	_, refused := errors.AsType[proxyRefusal](err)
	_, unknown := errors.AsType[*net.DNSError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	switch {
	case refused || operation.Op == "proxyconnect" || operation.Op == "socks connect":
		return AtProxy
	case unknown:
		return AtName
	case untrusted || notTLS || operation.Op == "remote error":
		return AtCertificate
	default:
		return AtConnection
	}
}
