package bootstrap

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/keyutil"
)

const (
	validity    = 10 * 365 * 24 * time.Hour
	renewBefore = 90 * 24 * time.Hour
	// bundleKey holds the certificates to trust: the current one and the one before it.
	bundleKey = "ca.crt"
)

// usable returns the certificate in data, and reports whether it is valid for host until after renewBefore.
func usable(data map[string][]byte, host string, now time.Time) (*tls.Certificate, bool) {
	pair, err := tls.X509KeyPair(data[corev1.TLSCertKey], data[corev1.TLSPrivateKeyKey])
	if err != nil {
		return nil, false
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(data[bundleKey])
	_, err = pair.Leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots, CurrentTime: now.Add(renewBefore)})
	return &pair, err == nil
}

// issue makes a self-signed certificate. The bundle keeps the previous one, which another controller pod may still be serving.
func issue(host string, now time.Time, previous []byte) (map[string][]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "kuik-mesh webhook"}, DNSNames: []string{host},
		// The API server's clock may be behind ours.
		NotBefore: now.Add(-24 * time.Hour), NotAfter: now.Add(validity),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	signed, err := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	if err != nil {
		return nil, err
	}
	private, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return nil, err
	}
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: signed})
	bundle := string(certificate)
	if block, _ := pem.Decode(previous); block != nil && block.Type == "CERTIFICATE" {
		bundle += string(pem.EncodeToMemory(block))
	}
	return map[string][]byte{corev1.TLSCertKey: certificate, corev1.TLSPrivateKeyKey: private, bundleKey: []byte(bundle)}, nil
}
