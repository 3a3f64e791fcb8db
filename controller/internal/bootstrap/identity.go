package bootstrap

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

// keyEntry is where a Secret has the private key of a fleet's hub or member.
const keyEntry = "key.pem"

// ReadIdentity returns the identity that has the key in a Secret and the given name.
func ReadIdentity(ctx context.Context, cluster client.Reader, secret client.ObjectKey, name string) (*link.Identity, error) {
	var stored corev1.Secret
	if err := cluster.Get(ctx, secret, &stored); err != nil {
		return nil, err
	}
	identity, err := link.NewIdentity(stored.Data[keyEntry], name)
	if err != nil {
		return nil, fmt.Errorf("%s in the Secret %s is damaged: %w; restore it, or delete the Secret and join again", keyEntry, secret, err)
	}
	return identity, nil
}

// AwaitIdentity is ReadIdentity, but creates the Secret if there is none, and retries until it succeeds. It returns nil when ctx ends.
func AwaitIdentity(ctx context.Context, cluster client.Client, secret client.ObjectKey, name string, log *slog.Logger) *link.Identity {
	backoff := loop.Backoff{Initial: time.Second, Max: 30 * time.Second}
	for retries := 0; ; retries++ {
		identity, err := readOrCreateIdentity(ctx, cluster, secret, name)
		if err == nil || ctx.Err() != nil {
			return identity
		}
		log.Error("getting the fleet's key", "error", err)
		loop.Sleep(ctx, backoff.Delay(retries))
	}
}

func readOrCreateIdentity(ctx context.Context, cluster client.Client, secret client.ObjectKey, name string) (*link.Identity, error) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	identity, err := ReadIdentity(ctx, cluster, secret, name)
	if !apierrors.IsNotFound(err) {
		return identity, err
	}
	created := Generated(secret.Namespace, secret.Name)
	created.Data = map[string][]byte{keyEntry: link.NewKey()}
	if err := cluster.Create(ctx, created); client.IgnoreAlreadyExists(err) != nil { // another controller pod may have been first
		return nil, err
	}
	return ReadIdentity(ctx, cluster, secret, name)
}
