// Package fleet has the steps that an operator takes to join a cluster to a hub: making a join token, and a kubeconfig for push mode.
package fleet

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/clientcmd"
	clientapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fleet/hub"
)

const maxTokenTTL = 7 * 24 * time.Hour

// Invitation is what a join token allows.
type Invitation struct {
	// Life is how long the token works.
	Life time.Duration
	// Cluster, if set, is the only name that may join with it.
	Cluster string
	// Labels win over those that the member asks for.
	Labels map[string]string
}

// Invite makes a join token on a hub. release has the hub's namespace, and the prefix of the names of its objects.
func Invite(ctx context.Context, cluster client.Client, release client.ObjectKey, invitation Invitation) (string, error) {
	if invitation.Life <= 0 || invitation.Life > maxTokenTTL {
		return "", fmt.Errorf("a token cannot live for %s; give up to %.0fh", invitation.Life, maxTokenTTL.Hours())
	}
	if err := cmp.Or(link.CheckName(cmp.Or(invitation.Cluster, "any")), link.CheckLabels(invitation.Labels)); err != nil {
		return "", err
	}
	terms := hub.Terms{Expires: time.Now().Add(invitation.Life), Cluster: invitation.Cluster, Labels: invitation.Labels}
	token, err := hub.Issue(ctx, cluster, release, terms)
	if err != nil {
		return "", err
	}
	return token.Text(), nil
}

// Kubeconfig returns, on a member in push mode, what its hub needs in order to write ImageSets there.
// server is the member's API server as the hub reaches it.
func Kubeconfig(ctx context.Context, cluster client.Reader, release client.ObjectKey, server string) ([]byte, error) {
	if address, err := url.Parse(server); err != nil || address.Scheme != "https" || address.Host == "" {
		return nil, fmt.Errorf("%q is not an API server's address; give https://HOST:PORT", server)
	}
	var secret corev1.Secret
	key := client.ObjectKey{Namespace: release.Namespace, Name: release.Name + "-fleet-push"}
	if err := cluster.Get(ctx, key, &secret); apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("there is no Secret %s; check the context, --namespace and --name, "+
			"and that the chart's fleet.member.mode is Push", key)
	} else if err != nil {
		return nil, err
	}
	if len(secret.Data[corev1.ServiceAccountTokenKey]) == 0 {
		return nil, fmt.Errorf("the cluster has not put a token into the Secret %s yet; try again", key)
	}
	member := &clientapi.Cluster{Server: server, CertificateAuthorityData: secret.Data[corev1.ServiceAccountRootCAKey]}
	return clientcmd.Write(clientapi.Config{
		CurrentContext: "member",
		Contexts:       map[string]*clientapi.Context{"member": {Cluster: "member", AuthInfo: "hub"}},
		Clusters:       map[string]*clientapi.Cluster{"member": member},
		AuthInfos:      map[string]*clientapi.AuthInfo{"hub": {Token: string(secret.Data[corev1.ServiceAccountTokenKey])}},
	})
}
