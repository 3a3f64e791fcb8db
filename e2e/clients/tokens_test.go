//go:build e2e

package clients

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
)

type credential struct{ user, password string }

var (
	anonymous = credential{}
	alice     = credential{"alice", "correct:horse@battery"}
	// bob has an account, but no right to alice's repositories.
	bob = credential{"bob", "another-good-password"}
)

func (c credential) String() string { return c.user + ":" + c.password }

// tokenService is what docker-registry relies on for rights that differ
// between repositories: alice may do anything, and anybody may pull from "public/".
type tokenService struct {
	certFile, keyFile, realm string

	cert   []byte
	key    *ecdsa.PrivateKey
	server *http.Server
}

// startTokenService makes one self-signed certificate, for the host's TLS and for signing tokens.
func startTokenService(t *testing.T, host *netlab.Host) *tokenService {
	t.Helper()
	dir := t.TempDir()
	s := &tokenService{certFile: filepath.Join(dir, "cert.pem"), keyFile: filepath.Join(dir, "key.pem")}
	var err error
	s.key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test registry"}, IPAddresses: []net.IP{net.ParseIP(host.Address)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	s.cert, err = x509.CreateCertificate(rand.Reader, template, template, s.key.Public(), s.key)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(s.key)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(s.certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.cert}), 0o600))
	require.NoError(t, os.WriteFile(s.keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))

	listener, err := host.Listen()
	require.NoError(t, err)
	s.realm, s.server = "https://"+listener.Addr().String()+"/token", &http.Server{Handler: s}
	go func() { _ = s.server.ServeTLS(listener, s.certFile, s.keyFile) }() // ends with Close
	t.Cleanup(func() { s.server.Close() })
	return s
}

func (s *tokenService) registrySettings() []string {
	return []string{
		"HTTP_TLS_CERTIFICATE=" + s.certFile, "HTTP_TLS_KEY=" + s.keyFile,
		"AUTH=token", "AUTH_TOKEN_REALM=" + s.realm, "AUTH_TOKEN_ROOTCERTBUNDLE=" + s.certFile,
		"AUTH_TOKEN_SERVICE=registry", "AUTH_TOKEN_ISSUER=tokens",
	}
}

type access struct {
	Type    string   `json:"type"`
	Name    string   `json:"name"`
	Actions []string `json:"actions"`
}

func (s *tokenService) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var caller credential
	caller.user, caller.password, _ = r.BasicAuth()
	if r.Method != http.MethodGet {
		http.NotFound(w, r)
		return
	}
	if caller != anonymous && caller != alice && caller != bob {
		http.Error(w, "wrong credential", http.StatusUnauthorized)
		return
	}
	granted := []access{}
	for _, scope := range r.URL.Query()["scope"] {
		switch parts := strings.Split(scope, ":"); {
		case len(parts) != 3:
		case caller == alice:
			granted = append(granted, access{parts[0], parts[1], strings.Split(parts[2], ",")})
		case strings.HasPrefix(parts[1], "public/"):
			granted = append(granted, access{parts[0], parts[1], []string{"pull"}})
		}
	}
	token, err := s.sign(caller.user, granted)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	fmt.Fprintf(w, `{"token":%q,"expires_in":300}`, token)
}

// sign returns a JSON web token.
func (s *tokenService) sign(user string, granted []access) (string, error) {
	rights, err := json.Marshal(granted)
	if err != nil {
		return "", err
	}
	encode, now := base64.RawURLEncoding.EncodeToString, time.Now().Unix()
	header := fmt.Appendf(nil, `{"typ":"JWT","alg":"ES256","x5c":[%q]}`, base64.StdEncoding.EncodeToString(s.cert))
	claims := fmt.Appendf(nil, `{"iss":"tokens","aud":"registry","sub":%q,"nbf":%d,"exp":%d,"access":%s}`, user, now, now+300, rights)
	signed := encode(header) + "." + encode(claims)
	sum := sha256.Sum256([]byte(signed))
	left, right, err := ecdsa.Sign(rand.Reader, s.key, sum[:])
	if err != nil {
		return "", err
	}
	return signed + "." + encode(append(left.FillBytes(make([]byte, 32)), right.FillBytes(make([]byte, 32))...)), nil
}
