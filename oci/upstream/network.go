package upstream

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpproxy"

	hostnet "github.com/kuik-mesh/kuik-mesh/internal/network"
	"github.com/kuik-mesh/kuik-mesh/oci/internal/textfile"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// network sends single requests, each with the TLS settings of its host.
type network struct {
	guard     *guard
	insecure  addresses
	userAgent string
	standard  *http.Transport
	perHost   map[string]*http.Transport // by HOST:PORT
}

func newNetwork(config Config) (*network, error) {
	n := &network{
		guard:     &guard{configured: addresses{}, dial: cmp.Or[hostnet.Network](config.Network, hostnet.System{}).Dial},
		insecure:  addresses{},
		userAgent: cmp.Or(config.UserAgent, "kuik-mesh"),
		perHost:   map[string]*http.Transport{},
	}
	roots, err := loadRoots(config.CAFiles)
	if err != nil {
		return nil, err
	}
	n.standard = &http.Transport{
		Proxy:                  n.proxyFromEnvironment(),
		OnProxyConnectResponse: refuseUnlessConnected,
		DialContext:            n.guard.dialContext,
		TLSClientConfig:        &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12},
		// HTTP/1.1 only: each layer has its own connection, so one that stalls or is read slowly blocks no other, and
		// buffers stay in the kernel.
		Protocols:              new(http.Protocols),
		DisableCompression:     true,
		TLSHandshakeTimeout:    10 * time.Second,
		MaxIdleConns:           64,
		MaxIdleConnsPerHost:    16,
		IdleConnTimeout:        90 * time.Second,
		MaxResponseHeaderBytes: 256 << 10,
	}
	n.standard.Protocols.SetHTTP1(true)
	for _, entry := range config.Insecure {
		host, err := ref.ParseRegistry(strings.TrimSpace(entry))
		if err != nil {
			return nil, fmt.Errorf("insecure registry: %w", err)
		}
		n.insecure.add(host)
		transport := n.transportFor(host)
		transport.TLSClientConfig.InsecureSkipVerify = true // no weaker than the plain HTTP that the operator allowed
		transport.TLSHandshakeTimeout = 3 * time.Second     // a plain HTTP server may wait for a line ending and never respond
	}
	for _, entry := range config.ClientCerts {
		if err := n.addClientCert(entry); err != nil {
			return nil, fmt.Errorf("registry client certificate %q: %w", entry, err)
		}
	}
	return n, nil
}

// transportFor returns the transport that only this host uses, and creates it if necessary.
func (n *network) transportFor(host string) *http.Transport {
	n.guard.configured.add(host)
	address := withPort(host, "https")
	if n.perHost[address] == nil {
		n.perHost[address] = n.standard.Clone()
	}
	return n.perHost[address]
}

func (n *network) proxyFromEnvironment() func(*http.Request) (*url.URL, error) {
	settings := httpproxy.FromEnvironment()
	// The guard must allow the proxies. Evaluating the settings without NO_PROXY yields each proxy's URL as the library
	// parses it.
	always := (&httpproxy.Config{HTTPProxy: settings.HTTPProxy, HTTPSProxy: settings.HTTPSProxy}).ProxyFunc()
	for _, scheme := range []string{"http", "https"} {
		if proxy, err := always(&url.URL{Scheme: scheme, Host: "registry.invalid"}); err == nil && proxy != nil {
			host := proxy.Host
			if proxy.Port() == "" && strings.HasPrefix(proxy.Scheme, "socks") {
				host += ":1080"
			}
			n.guard.configured[withPort(host, proxy.Scheme)] = true
		}
	}
	choose := settings.ProxyFunc()
	return func(r *http.Request) (*url.URL, error) { return choose(r.URL) }
}

// loadRoots returns nil, which means the system's roots, when there is nothing to add.
func loadRoots(files []string) (*x509.CertPool, error) {
	if len(files) == 0 {
		return nil, nil
	}
	roots := systemRoots()
	for _, file := range files {
		text, err := readPEM(file)
		if err != nil {
			return nil, fmt.Errorf("registry CA: %w", err)
		}
		if !roots.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("registry CA %s holds no PEM certificate; convert a binary one with: openssl x509 -inform der", file)
		}
	}
	return roots, nil
}

// systemRoots returns a copy of the system's roots, or an empty pool if it has none.
func systemRoots() *x509.CertPool {
	roots, err := x509.SystemCertPool()
	if err != nil {
		return x509.NewCertPool()
	}
	return roots
}

// readPEM reads a PEM file, and removes the byte order mark and the indentation that pasting may add.
func readPEM(file string) ([]byte, error) {
	text, err := textfile.Read(file)
	var clean []byte
	for line := range bytes.Lines(text) {
		clean = append(append(clean, bytes.TrimSpace(line)...), '\n')
	}
	return clean, err
}

func (n *network) addClientCert(entry string) error {
	name, files, _ := strings.Cut(entry, "=")
	certFile, keyFile, complete := strings.Cut(files, ",")
	if !complete {
		return errors.New("want HOST=CERT,KEY with the paths of two PEM files")
	}
	host, err := ref.ParseRegistry(strings.TrimSpace(name))
	if err != nil {
		return err
	}
	var latest atomic.Pointer[tls.Certificate]
	load := func() error {
		cert, certErr := readPEM(strings.TrimSpace(certFile))
		key, keyErr := readPEM(strings.TrimSpace(keyFile))
		if err := cmp.Or(certErr, keyErr); err != nil {
			return err
		}
		pair, err := tls.X509KeyPair(cert, key)
		if err == nil {
			latest.Store(&pair)
		}
		return err
	}
	if err := load(); err != nil {
		return err
	}
	n.transportFor(host).TLSClientConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		_ = load() // in the middle of a renewal, the last good pair still works
		return latest.Load(), nil
	}
	return nil
}

// RoundTrip sends one request. It does not follow redirects.
func (n *network) RoundTrip(r *http.Request) (*http.Response, error) {
	address := withPort(r.URL.Host, r.URL.Scheme)
	if err := n.guard.checkName(address); err != nil {
		return nil, err
	}
	r.Header.Set("User-Agent", n.userAgent)
	return cmp.Or(n.perHost[address], n.standard).RoundTrip(r)
}

func (n *network) closeIdle() {
	n.standard.CloseIdleConnections()
	for _, transport := range n.perHost {
		transport.CloseIdleConnections()
	}
}
