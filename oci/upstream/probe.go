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

// Way is one way to a registry, as a probe found it.
type Way struct {
	// Host is the registry's, or one of its mirrors'.
	Host   string
	Mirror bool
	// Proxy is empty for a direct way. It has no login in it.
	Proxy string
	// Stage is where Err happened.
	Stage Stage
	Err   error
	// Certificate is nil over plain HTTP. Unverified is set for an insecure registry.
	Certificate *x509.Certificate
	Unverified  bool
	// Date is the registry's clock, if it told.
	Date time.Time
}

// Probe asks each of a registry's mirrors, and then the registry, for /v2/ without a login.
func (c *Client) Probe(ctx context.Context, registry string, patience time.Duration) []Way {
	c.network.closeIdle() // an old connection would hide a new firewall or certificate
	c.node.closeIdle()
	var ways []Way
	for _, m := range c.mirrorsOf(registry) {
		way := c.probe(ctx, source{client: c, origin: m.origin}, patience)
		way.Mirror = true
		ways = append(ways, way)
	}
	return append(ways, c.probe(ctx, c.registrySource(ref.Repository{Registry: registry}, oci.Credential{}), patience))
}

func (c *Client) probe(ctx context.Context, s source, patience time.Duration) Way {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("no answer within %s", patience))
	defer cancel()
	way, scheme := Way{Host: s.origin.host, Unverified: s.origin.insecure}, "https"
	response, err := s.firstHop(ctx, query{method: http.MethodGet, target: url.URL{Path: s.api("")}}, "") //nolint:bodyclose // discarded below
	if s.origin.plainOnly || err == nil && response.TLS == nil {
		scheme = "http"
	}
	if proxy, _ := c.network.standard.Proxy(&http.Request{URL: &url.URL{Scheme: scheme, Host: way.Host}}); proxy != nil {
		way.Proxy = site(proxy)
	}
	if err != nil {
		way.Stage, way.Err = stageOf(err), err
		if refused, ok := errors.AsType[*tls.CertificateVerificationError](err); ok && len(refused.UnverifiedCertificates) > 0 {
			way.Certificate = refused.UnverifiedCertificates[0]
		}
		return way
	}
	defer reply{Response: response}.discard()
	way.Stage = Answered
	way.Date, _ = http.ParseTime(response.Header.Get("Date")) // it is optional
	if response.TLS != nil && len(response.TLS.PeerCertificates) > 0 {
		way.Certificate = response.TLS.PeerCertificates[0]
	}
	if response.StatusCode == http.StatusProxyAuthRequired {
		way.Stage, way.Err = AtProxy, proxyRefusal(response.StatusCode)
	}
	// A registry made of static files may have nothing at its root, and one that is failing is still there.
	servesPage := isHTML(response.Header) && (response.StatusCode == http.StatusOK || response.StatusCode == http.StatusForbidden)
	if (servesPage || isRedirect(response.StatusCode)) && !hasRegistryHeaders(response.Header) && !s.isRegistry(ctx) {
		way.Err = fmt.Errorf("%s is answered by something that is not a registry, with status %d", s.api(""), response.StatusCode)
	}
	return way
}

// proxyRefusal is the status with which a proxy would not connect.
type proxyRefusal int

func (p proxyRefusal) Error() string {
	return strings.TrimSpace(fmt.Sprintf("the proxy answers %d %s", int(p), http.StatusText(int(p))))
}

func refuseUnlessConnected(_ context.Context, _ *url.URL, _ *http.Request, answer *http.Response) error {
	if answer.StatusCode != http.StatusOK {
		return proxyRefusal(answer.StatusCode)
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
