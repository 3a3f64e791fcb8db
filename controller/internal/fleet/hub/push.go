package hub

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fleet/copies"
)

const (
	kubeconfigEntry = "kubeconfig"
	// maxResponseSize keeps a member's API server from filling the hub's memory.
	maxResponseSize = 32 << 20
)

// pusher is the copies.Target of one member in push mode. Each has its own goroutine, so that a slow member delays no other.
type pusher struct {
	hub    *Hub
	name   string
	uid    types.UID
	copies *copies.Reconciler
	stop   context.CancelFunc

	kubeconfig []byte
	readAt     time.Time
	cluster    client.WithWatch
}

// pushAll runs a pusher for each accepted member in push mode, until ctx ends.
func (h *Hub) pushAll(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	pushers := map[types.UID]*pusher{}
	h.onEachPlan(ctx, func(p *plan) {
		wanted := map[types.UID]*pusher{}
		for _, m := range p.members {
			if m.cluster == nil || m.mode() != v1alpha1.ModePush {
				continue
			}
			push := pushers[m.UID]
			if push == nil {
				pushCtx, stop := context.WithCancel(ctx)
				push = &pusher{hub: h, name: m.Name, uid: m.UID, copies: copies.New(), stop: stop}
				running.Go(func() { push.copies.Run(pushCtx, push) })
			}
			wanted[m.UID] = push
			push.copies.SetOrders(new(h.orders(m)))
		}
		for uid, push := range pushers {
			if wanted[uid] == nil {
				push.stop()
			}
		}
		pushers = wanted
	})
}

// member returns the pusher's member in the current plan, or nil if it has been deleted.
func (p *pusher) member() *member {
	if m := p.hub.plan.Load().members[p.name]; m != nil && m.UID == p.uid {
		return m
	}
	return nil
}

// Allow accepts every set. In push mode, an admission policy in the member's cluster enforces its limits.
func (*pusher) Allow(link.Assignment) error { return nil }

// Connect returns a client for the kubeconfig in the member's Secret, which it reads again once in each heartbeat.
func (p *pusher) Connect(ctx context.Context) (client.WithWatch, error) {
	m := p.member()
	if m == nil || m.cluster == nil {
		return nil, errors.New("it is not accepted")
	}
	if p.cluster != nil && time.Since(p.readAt) < p.hub.Heartbeat {
		return p.cluster, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var secret corev1.Secret
	key := client.ObjectKey{Namespace: p.hub.Release.Namespace, Name: cmp.Or(m.Spec.KubeconfigSecret, m.Name+"-kubeconfig")}
	err := p.hub.Live.Get(ctx, key, &secret)
	if text := secret.Data[kubeconfigEntry]; err == nil && (p.cluster == nil || !bytes.Equal(text, p.kubeconfig)) {
		p.kubeconfig = text
		p.cluster, err = p.dial(text)
	}
	p.readAt = time.Now()
	if err != nil {
		p.cluster = nil
		return nil, fmt.Errorf("the Secret %s needs the output of kuik-controller fleet kubeconfig under the key %s: %w",
			key, kubeconfigEntry, err)
	}
	return p.cluster, nil
}

func (p *pusher) dial(kubeconfig []byte) (client.WithWatch, error) {
	config, err := restConfig(kubeconfig)
	if err != nil {
		return nil, err
	}
	// The mapper is static, because discovery would call the member's API server without a deadline.
	mapper := meta.NewDefaultRESTMapper(nil)
	mapper.Add(schema.FromAPIVersionAndKind(v1alpha1.APIVersion, "ImageSet"), meta.RESTScopeNamespace)
	return client.NewWithWatch(config, client.Options{Scheme: p.hub.Live.Scheme(), Mapper: mapper})
}

// restConfig accepts only a kubeconfig that is self-contained. It comes from the member's operator, and a kubeconfig can
// name a program to run, or a file to send, such as the hub's own token.
func restConfig(text []byte) (*rest.Config, error) {
	file, err := clientcmd.Load(bytes.TrimPrefix(text, []byte("\ufeff")))
	if err != nil {
		return nil, errors.New("it is not a kubeconfig") // the parser's error may quote a credential
	}
	chosen := file.Contexts[file.CurrentContext]
	if chosen == nil || file.Clusters[chosen.Cluster] == nil || file.AuthInfos[chosen.AuthInfo] == nil {
		return nil, errors.New("it has no current context with a cluster and a user")
	}
	cluster := file.Clusters[chosen.Cluster]
	user := file.AuthInfos[chosen.AuthInfo]
	namesFile := cmp.Or(user.TokenFile, user.ClientCertificate, user.ClientKey, cluster.CertificateAuthority) != ""
	switch {
	case user.Exec != nil || user.AuthProvider != nil || namesFile:
		return nil, errors.New("it may not name a program or a file, and must hold its token and certificates itself")
	case cluster.InsecureSkipTLSVerify || !strings.HasPrefix(cluster.Server, "https://"):
		return nil, errors.New("its server must be https, with a certificate that is checked")
	case cluster.ProxyURL != "":
		return nil, errors.New("it may not name a proxy; give the hub one with the chart's fleet.proxy")
	}
	return &rest.Config{
		Host: cluster.Server, BearerToken: user.Token, UserAgent: "kuik-controller hub", QPS: 50, Burst: 200, WarningHandler: rest.NoWarnings{},
		TLSClientConfig: rest.TLSClientConfig{
			ServerName: cluster.TLSServerName, CAData: cluster.CertificateAuthorityData,
			CertData: user.ClientCertificateData, KeyData: user.ClientKeyData,
		},
		WrapTransport: func(inner http.RoundTripper) http.RoundTripper { return restrictedTransport{inner} },
	}, nil
}

// restrictedTransport bounds the size of responses, and refuses redirects, which could lead into the hub's own network.
type restrictedTransport struct{ inner http.RoundTripper }

func (t restrictedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.inner.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode/100 == 3 {
		response.Body.Close()
		return nil, errors.New("the API server answers with a redirect")
	}
	response.Body = http.MaxBytesReader(nil, response.Body, maxResponseSize)
	return response, nil
}

// Report writes the outcome of a pass into the MemberCluster, if it has changed.
func (p *pusher) Report(ctx context.Context, statuses []v1alpha1.CopyStatus, failure error) {
	m := p.member()
	if m == nil {
		return
	}
	sets := sanitizeSets(statuses, m)
	problem := ""
	if failure != nil {
		problem = printable(failure.Error(), maxMessage)
	}
	if problem == m.Status.PushError && reflect.DeepEqual(sets, m.Status.Sets) {
		return
	}
	if err := p.hub.patchStatus(ctx, m, statusPatch{Sets: &sets, PushError: &problem}); client.IgnoreNotFound(err) != nil && ctx.Err() == nil {
		p.hub.Log.Warn("writing a member's status", "member", m.Name, "error", err)
	}
}
