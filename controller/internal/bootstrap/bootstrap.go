// Package bootstrap creates, at run time, what a chart cannot render the same way twice: the webhook's certificate,
// the mesh secret, and the private key of a fleet's hub or member.
//
// Every controller pod runs it. They agree because the API server lets only one of them create or replace a Secret,
// and the others then read that.
package bootstrap

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"sync/atomic"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	// GeneratedLabel marks the Secrets made here, so that uninstalling finds them.
	GeneratedLabel = "kuik-mesh.io/generated"

	secretKey     = "secret"
	checkInterval = 15 * time.Second
	checkTimeout  = 10 * time.Second
)

var backoff = loop.Backoff{Initial: time.Second, Max: checkInterval}

// Reconciler keeps the certificate and the mesh secret in place.
type Reconciler struct {
	// Client must read from the API server, and not from a cache.
	Client    client.Client
	Namespace string
	// MeshSecret names the Secret with the mesh secret, which is made if GenerateMeshSecret is set.
	MeshSecret         string
	GenerateMeshSecret bool
	TLSSecret          string
	// Host is the name by which the API server calls the webhook.
	Host string
	// Webhooks names the MutatingWebhookConfiguration.
	Webhooks string
	// Wake asks for a check now.
	Wake loop.Signal
	Log  *slog.Logger

	certificate atomic.Pointer[tls.Certificate]
	meshSecret  atomic.Pointer[meshSecret]
}

type meshSecret struct {
	text []byte
	ring secret.Ring
}

// Certificate is a tls.Config's GetCertificate.
func (r *Reconciler) Certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if certificate := r.certificate.Load(); certificate != nil {
		return certificate, nil
	}
	return nil, errors.New("the webhook has no certificate yet")
}

// Secret returns the mesh secret, which is empty until it has been read.
func (r *Reconciler) Secret() secret.Ring {
	if current := r.meshSecret.Load(); current != nil {
		return current.ring
	}
	return secret.Ring{}
}

// Run checks until ctx ends.
func (r *Reconciler) Run(ctx context.Context) error {
	for retries := 0; ctx.Err() == nil; {
		err := r.check(ctx)
		if err == nil {
			retries = 0
			r.Wake.Wait(ctx, checkInterval)
			continue
		}
		// A conflict only means that another controller pod wrote the Secret first.
		if ctx.Err() == nil && !apierrors.IsAlreadyExists(err) && !apierrors.IsConflict(err) {
			r.Log.Error("setting up", "error", err)
		}
		r.Wake.Wait(ctx, backoff.Delay(retries))
		retries++
	}
	return nil
}

func (r *Reconciler) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	return errors.Join(r.checkMeshSecret(ctx), r.checkCertificate(ctx))
}

// Generated returns an empty Secret that has GeneratedLabel.
func Generated(namespace, name string) *corev1.Secret {
	labels := map[string]string{GeneratedLabel: "true"}
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: labels}}
}

func (r *Reconciler) checkMeshSecret(ctx context.Context) error {
	stored := Generated(r.Namespace, r.MeshSecret)
	err := r.Client.Get(ctx, client.ObjectKeyFromObject(stored), stored)
	if apierrors.IsNotFound(err) && r.GenerateMeshSecret {
		// A Secret that was deleted by mistake is restored with its old value, because a new one would split the mesh.
		text := secret.Generate()
		if known := r.meshSecret.Load(); known != nil {
			text = known.text
		}
		stored.Data = map[string][]byte{secretKey: text}
		err = r.Client.Create(ctx, stored)
	}
	var ring secret.Ring
	if err == nil {
		ring, err = secret.Parse(stored.Data[secretKey])
	}
	if err != nil {
		return fmt.Errorf("the mesh secret must be under the key %q of the Secret %s: %w", secretKey, client.ObjectKeyFromObject(stored), err)
	}
	r.meshSecret.Store(&meshSecret{stored.Data[secretKey], ring})
	return nil
}

func (r *Reconciler) checkCertificate(ctx context.Context) error {
	stored := Generated(r.Namespace, r.TLSSecret)
	now := time.Now()
	_, err := controllerutil.CreateOrUpdate(ctx, r.Client, stored, func() (err error) {
		if _, good := usable(stored.Data, r.Host, now); !good {
			stored.Data, err = issue(r.Host, now, stored.Data[corev1.TLSCertKey])
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("reading or renewing the webhook's certificate: %w", err)
	}
	certificate, _ := usable(stored.Data, r.Host, now)
	// The API server must trust a certificate before it is served.
	if err := r.publish(ctx, stored.Data[bundleKey]); err != nil {
		return fmt.Errorf("giving the webhook's certificate to the API server: %w", err)
	}
	r.certificate.Store(certificate)
	return nil
}

func (r *Reconciler) publish(ctx context.Context, bundle []byte) error {
	var current admissionv1.MutatingWebhookConfiguration
	if err := r.Client.Get(ctx, client.ObjectKey{Name: r.Webhooks}, &current); err != nil {
		return client.IgnoreNotFound(err) // not installed yet, or turned off
	}
	wanted := current.DeepCopy()
	for i := range wanted.Webhooks {
		wanted.Webhooks[i].ClientConfig.CABundle = bundle
	}
	if reflect.DeepEqual(wanted, &current) {
		return nil
	}
	return r.Client.Patch(ctx, wanted, client.StrategicMergeFrom(&current))
}
