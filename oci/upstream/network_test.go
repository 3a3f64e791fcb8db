package upstream

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	tr "github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

// identity is a self-signed certificate for 127.0.0.1 and registry.test.
type identity struct {
	certFile, keyFile string
	server            *tls.Config
	pool              *x509.CertPool
}

func newIdentity(t *testing.T) identity {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{{127, 0, 0, 1}},
		DNSNames: []string{"registry.test"}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	id := identity{
		// As Notepad saves what was pasted from a YAML file.
		certFile: writeFile(t, "\ufeff  "+strings.ReplaceAll(string(certPEM), "\n", "\r\n  ")),
		keyFile:  writeFile(t, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))),
		server:   &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: private}}},
		pool:     x509.NewCertPool(),
	}
	id.pool.AppendCertsFromPEM(certPEM)
	return id
}

func writeFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file.pem")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestHTTPSIsEnforcedAndVerified(t *testing.T) {
	id := newIdentity(t)
	secure, plain := startRegistry(t, tr.Options{TLS: id.server}), startRegistry(t, tr.Options{})
	both := []string{secure.Address(), plain.Address()}
	try := func(up *tr.Registry, config Config) error {
		_, err := pull(t.Context(), newClient(t, config), repoAt(up.Address()), ann)
		return err
	}
	assert.ErrorContains(t, try(plain, Config{Allowed: both}), "--insecure-registry")
	assert.Zero(t, plain.Counts().Requests)
	assert.ErrorContains(t, try(secure, Config{Allowed: both}), "--registry-ca")
	assert.NoError(t, try(secure, Config{Allowed: both, CAFiles: []string{id.certFile}}))
	assert.NoError(t, try(secure, Config{Insecure: both}))
}

func TestAPrivateCAAddsToTheSystemsRoots(t *testing.T) {
	id := newIdentity(t)
	want, err := x509.SystemCertPool()
	require.NoError(t, err)
	cert, err := x509.ParseCertificate(id.server.Certificates[0].Certificate[0])
	require.NoError(t, err)
	want.AddCert(cert)
	assert.True(t, want.Equal(newClient(t, Config{CAFiles: []string{id.certFile}}).network.standard.TLSClientConfig.RootCAs))
}

func TestASecureRegistryCannotDowngradeToHTTP(t *testing.T) {
	var reached atomic.Bool
	plain := script(t, func(http.ResponseWriter, *http.Request) { reached.Store(true) })
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/realm") {
			demand(w, `Bearer realm="http://`+plain+`"`)
		} else {
			http.Redirect(w, r, "http://"+plain, http.StatusFound)
		}
	}))
	id := newIdentity(t)
	server.TLS = id.server
	server.StartTLS()
	defer server.Close()
	address := server.Listener.Addr().String()
	client := newClient(t, Config{Allowed: []string{address, plain}, CAFiles: []string{id.certFile}})
	for _, tag := range []string{"redirect", "realm"} {
		_, err := client.Resolve(t.Context(), repoAt(address), ann, tag)
		assert.ErrorContains(t, err, "is not HTTPS")
	}
	assert.False(t, reached.Load())
}

// switchable counts connections, and speaks TLS on them while it has a config.
type switchable struct {
	net.Listener
	accepted atomic.Int32
	config   atomic.Pointer[tls.Config]
}

func (l *switchable) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	l.accepted.Add(1)
	if config := l.config.Load(); config != nil && err == nil {
		conn = tls.Server(conn, config)
	}
	return conn, err
}

func TestAnInsecureRegistrysSchemeIsLearnedOnceAndMayChange(t *testing.T) {
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	listener := &switchable{Listener: inner}
	up := startRegistry(t, tr.Options{Listener: listener, Quirks: tr.Basic})
	client := newClient(t, Config{Insecure: []string{up.Address()}})
	for _, config := range []*tls.Config{nil, newIdentity(t).server, nil} {
		listener.config.Store(config)
		before := listener.accepted.Load()
		for range 3 {
			client.network.closeIdle()
			_, err := client.Resolve(t.Context(), repoAt(up.Address()), anonymous, "v1")
			require.NoError(t, err)
		}
		assert.EqualValues(t, 3+1, listener.accepted.Load()-before)
	}
}

func TestAClientCertificateIsPresentedAndRenewed(t *testing.T) {
	server, stale, renewed := newIdentity(t), newIdentity(t), newIdentity(t)
	server.server.ClientAuth, server.server.ClientCAs = tls.RequireAndVerifyClientCert, renewed.pool
	up := startRegistry(t, tr.Options{TLS: server.server})
	client := newClient(t, Config{CAFiles: []string{server.certFile},
		ClientCerts: []string{up.Address() + "=" + stale.certFile + "," + stale.keyFile}})
	_, err := pull(t.Context(), client, repoAt(up.Address()), anonymous)
	require.Error(t, err)

	require.NoError(t, os.Rename(renewed.certFile, stale.certFile))
	require.NoError(t, os.Rename(renewed.keyFile, stale.keyFile))
	_, err = pull(t.Context(), client, repoAt(up.Address()), anonymous)
	assert.NoError(t, err)
}

func TestProxyVariables(t *testing.T) {
	id := newIdentity(t)
	up := startRegistry(t, tr.Options{TLS: id.server})
	// Whatever it is asked for, this proxy connects to the test's registry.
	proxy := script(t, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "CONNECT registry.test:443", r.Method+" "+r.Host)
		near, _, err := http.NewResponseController(w).Hijack()
		far, dialErr := net.Dial("tcp", up.Address())
		if !assert.NoError(t, err) || !assert.NoError(t, dialErr) {
			return
		}
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			_, _ = io.Copy(far, near)
			far.Close()
		}()
		_, _ = io.Copy(near, far)
		near.Close()
	})
	withoutProxy(t)
	t.Setenv("HTTPS_PROXY", "http://"+proxy)
	config := Config{CAFiles: []string{id.certFile}}
	_, err := pull(t.Context(), newClient(t, config), repoAt("registry.test"), ann)
	require.NoError(t, err)

	t.Setenv("NO_PROXY", ".test")
	_, err = pull(t.Context(), newClient(t, config), repoAt("registry.test"), ann)
	assert.ErrorContains(t, err, "no route to registry.test")
}

func TestBadSettingsNameTheirCause(t *testing.T) {
	id := newIdentity(t)
	for want, config := range map[string]Config{
		"without scheme":     {Insecure: []string{"http://a.example"}},
		"allowed registry":   {Allowed: []string{"a.*.example"}},
		"no such file":       {CAFiles: []string{filepath.Join(t.TempDir(), "missing")}},
		"no PEM certificate": {CAFiles: []string{id.keyFile}},
		"HOST=CERT,KEY":      {ClientCerts: []string{"a.example=" + id.certFile}},
		"does not match":     {ClientCerts: []string{"a.example=" + id.certFile + "," + newIdentity(t).keyFile}},
		"REGISTRY=URL":       {Mirrors: []string{"https://m.example"}},
		"http or https":      {Mirrors: []string{"docker.io=ftp://m.example"}},
		"may not hold":       {Mirrors: []string{"docker.io=https://u:SECRET@m.example"}},
	} {
		_, err := New(config)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "SECRET")
		assert.Zero(t, oci.StatusOf(err))
	}
}
