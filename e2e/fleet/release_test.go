//go:build e2e

package fleet

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const registry = "registry.example"

func ours(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: system, Name: "kuik-mesh-" + name}
}

func render(values string) (string, error) {
	return run(values, tool("helm"), "template", "kuik-mesh", chart, "-n", system, "--no-hooks", "--kube-version", "1.34.0",
		"--set", "image.repository=registry.example/kuik-mesh,ports.status="+statusPort, "-f", "-")
}

// install applies the chart, and starts so many replicas of its controller.
func (c *cluster) install(values string, replicas int) error {
	objects, err := render(values)
	if err != nil {
		return err
	}
	for _, name := range []string{system, "shop"} {
		if err := c.Create(c.lab.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}); err != nil {
			return err
		}
	}
	if err := c.apply(objects); err != nil {
		return err
	}
	err = poll.Until(c.lab.Context(), waitTimeout, func(ctx context.Context) error {
		if err := cmp.Or(c.List(ctx, &v1alpha1.ImageSetList{}), c.List(ctx, &v1alpha1.CachedImageList{})); err != nil || c.name != "hub" {
			return err
		}
		return c.List(ctx, &v1alpha1.MemberClusterList{})
	})
	if err != nil {
		return err
	}
	return c.startControllers(replicas)
}

func (c *cluster) tokenOf(account string) (string, error) {
	request := &authenticationv1.TokenRequest{}
	err := c.SubResource("token").Create(c.lab.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: system, Name: ours(account).Name}}, request)
	return request.Status.Token, err
}

func (c *cluster) controllerAddress(replica int) string { return c.address(10 + replica) }

// startControllers uses the Deployment's arguments and GOMEMLIMIT, and the rights of its service account.
func (c *cluster) startControllers(replicas int) error {
	var deployment appsv1.Deployment
	if err := c.Get(c.lab.Context(), ours("controller"), &deployment); err != nil {
		return err
	}
	token, err := c.tokenOf("controller")
	if err != nil {
		return err
	}
	kubeconfig, err := c.writeKubeconfig("controller.conf", token)
	if err != nil {
		return err
	}
	var env []string
	for _, variable := range deployment.Spec.Template.Spec.Containers[0].Env {
		if variable.Name == "GOMEMLIMIT" && variable.Value != "" {
			env = append(env, variable.Name+"="+variable.Value)
		}
	}
	c.controllers = nil
	for i := range replicas {
		at, args := c.controllerAddress(i), deployment.Spec.Template.Spec.Containers[0].Args
		words := slices.Concat([]string{filepath.Join(c.lab.programs, "kuik-controller"), "serve", "--kubeconfig", kubeconfig}, args,
			[]string{"--webhook-listen", at + ":19443", "--health-listen", at + ":18081", "--metrics-listen", "0"})
		if slices.Contains(args, "--hub-listen=:7443") {
			words = append(words, "--hub-listen", at+hubPort)
		}
		process, err := c.lab.start(c.name+"-controller"+strconv.Itoa(i), env, words...)
		if err != nil {
			return err
		}
		c.controllers = append(c.controllers, process)
	}
	return nil
}

type peer struct {
	*proc.Process
	*api.Client
	address string
}

func (p *peer) client(name, credential string) *testregistry.Client {
	return &testregistry.Client{Address: p.address + endpointPort, Repository: name, Login: credential}
}

// startPeers gives them the secret that the controller has made, and a pod each for it to find.
func (c *cluster) startPeers(count int, env []string, flags ...string) error {
	ctx := c.lab.Context()
	var stored corev1.Secret
	if err := poll.Until(ctx, waitTimeout, func(ctx context.Context) error { return c.Get(ctx, ours("secret"), &stored) }); err != nil {
		return err
	}
	ring, err := secret.Parse(stored.Data["secret"])
	var daemons appsv1.DaemonSet
	if err := cmp.Or(err, os.WriteFile(c.path("secret"), stored.Data["secret"], 0o600), c.Get(ctx, ours("peer"), &daemons)); err != nil {
		return err
	}
	for i := range count {
		name, at := fmt.Sprintf("%s-node%d", c.name, i), c.address(20+i)
		p := &peer{address: at, Client: api.NewClient(at+":"+statusPort, ring)}
		words := append([]string{
			filepath.Join(c.lab.programs, "kuik-peer"), "serve", "--name", name, "--data-dir", c.path(name), "--secret-file", c.path("secret"),
			"--listen", at + endpointPort, "--status-listen", at + ":" + statusPort, "--mesh-listen", at + meshPort,
			"--insecure-registry", registry, "--min-free", "0",
		}, flags...)
		if i > 0 {
			words = append(words, "--join", c.address(20)+meshPort)
		}
		if p.Process, err = c.lab.start(name, env, words...); err != nil {
			return err
		}
		c.peers = append(c.peers, p)
		if err := p.AwaitReady(ctx, func(ctx context.Context) error { _, err := p.Status(ctx); return err }); err != nil {
			return err
		}
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: system, Name: name, Labels: daemons.Spec.Template.Labels}, Spec: *daemons.Spec.Template.Spec.DeepCopy()}
		pod.Spec.NodeName = name
		if err := c.Create(ctx, pod); err != nil {
			return err
		}
		pod.Status.PodIP = at
		pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(time.Now())}}
		if err := c.Status().Update(ctx, pod); err != nil {
			return err
		}
	}
	return nil
}

// fillPushToken does what kube-controller-manager would.
func (c *cluster) fillPushToken() error {
	var stored corev1.Secret
	token, tokenErr := c.tokenOf("fleet-push")
	authority, err := os.ReadFile(c.authority())
	if err := cmp.Or(tokenErr, err, c.Get(c.lab.Context(), ours("fleet-push"), &stored)); err != nil {
		return err
	}
	stored.Data = map[string][]byte{corev1.ServiceAccountTokenKey: []byte(token), corev1.ServiceAccountRootCAKey: authority}
	return c.Update(c.lab.Context(), &stored)
}
