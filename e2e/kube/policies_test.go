//go:build e2e

package kube

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/webhook"
)

func apply(t testing.TB, manifest string) (remove func()) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "manifest.yaml")
	require.NoError(t, os.WriteFile(file, []byte(manifest), 0o600))
	must(t, "kubectl", "apply", "-f", file)
	remove = func() { must(t, "kubectl", "delete", "--ignore-not-found", "-f", file) }
	t.Cleanup(remove)
	return remove
}

// awaitRefusal waits until the API server has begun to enforce a policy against an image.
func (n *tenant) awaitRefusal(image, why string) {
	n.t.Helper()
	eventually(n.t, waitTimeout, func(ctx context.Context) error {
		err := n.Create(ctx, &corev1.Pod{ObjectMeta: n.meta("refused"), Spec: spec(image, "")}, client.DryRunAll)
		return expect(err != nil && strings.Contains(err.Error(), why), "the answer for %s is %v", image, err)
	})
}

func TestAdmissionPolicies(t *testing.T) {
	c := anyCluster(t)
	app := c.newImage(t)

	t.Run("one that forbids localhost names blocks no pod", func(t *testing.T) {
		n, other := c.newTenant(t, "2"), c.newTenant(t, "")
		remove := apply(t, fmt.Sprintf(`
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: no-localhost}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}]
    namespaceSelector: {matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: [%s, %s]}]}
  validations: [{expression: 'object.spec.containers.all(c, !c.image.startsWith("localhost"))', message: no images from localhost}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: no-localhost}
spec: {policyName: no-localhost, validationActions: [Deny]}`, n.name, system))
		n.awaitRefusal(app.rewritten(), "no images from localhost")

		n.deployment("web", 3, spec(app.name, ""))
		bare := n.pod("bare", spec(app.name, ""))
		assert.Equal(t, app.name, bare.Spec.Containers[0].Image)
		assert.Contains(t, bare.Annotations[webhook.NotRewrittenAnnotation], "no images from localhost")
		n.kubectl("rollout", "status", "deployment/web", "--timeout=90s")
		assert.NotContains(t, n.kubectl("get", "events"), "FailedCreate")
		c.awaitEvent(t, n.name, n.name, "PolicyRefusesRewriting", "no images from localhost")
		assert.Equal(t, app.rewritten(), other.admitted(app.name), "the policy does not cover that namespace")
		// This is the Job that holds an install, which must end well.
		assert.Contains(t, must(t, "kubectl", "exec", "-n", system, "deployment/kuik-mesh-controller", "--", "kuik-controller", "await", "--image", c.image),
			"pods keep their image names: PolicyRefusesRewriting")

		remove()
		eventually(t, waitTimeout, func(context.Context) error {
			return expect(n.admitted(app.name) == app.rewritten(), "it is not rewritten yet")
		})
	})

	t.Run("the example admits allowed registries under both names, beside Pod Security", func(t *testing.T) {
		example, err := os.ReadFile(examples + "policies/allowed-registries.yaml")
		require.NoError(t, err)
		apply(t, string(example))
		n := c.newTenant(t, "")
		n.kubectl("label", "namespace", n.name, "allowed-registries=enforce")
		n.awaitRefusal("nginx", "must come from registry.example")
		n.awaitRefusal(endpoint+"registry.example.org/app", "must come from registry.example")

		n.kubectl("label", "namespace", n.name, "pod-security.kubernetes.io/enforce=restricted")
		s := spec("registry.example/app", "")
		s.Containers[0].SecurityContext = &corev1.SecurityContext{
			RunAsNonRoot: new(true), AllowPrivilegeEscalation: new(false), Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		}
		pod := n.pod("restricted", s, client.DryRunAll)
		assert.Equal(t, endpoint+"registry.example/app", pod.Spec.Containers[0].Image)
		assert.Equal(t, webhook.Originals{"app": "registry.example/app"}, webhook.ReadOriginals(pod.Annotations), "scanners find the original here")
	})
}

func TestBypasses(t *testing.T) {
	c := testbed(t)
	app := c.newImage(t)
	neverFailed := func(t *testing.T, n *tenant, pod string) {
		t.Helper()
		assert.Empty(t, n.kubectl("get", "events", "-o", "name", "--field-selector", "reason=Failed,involvedObject.name="+pod))
	}

	t.Run("a registry that only runtimes reach", func(t *testing.T) {
		const node = "node2"
		// Only this node's containerd knows what the name stands for.
		n, alias := c.newTenant(t, "2"), "alias-"+unique()+".test"
		hosts := "/etc/containerd/certs.d/" + alias
		c.control(t, "exec", node, "sh", "-c", `mkdir -p "$0" && echo '[host."https://registry.test"]' >"$0/hosts.toml"`, hosts)
		t.Cleanup(func() { c.control(t, "exec", node, "rm", "-r", hosts) })
		name := strings.Replace(app.name, c.registry, alias, 1)

		assert.Equal(t, endpoint+name, n.pod("first", spec(name, node)).Spec.Containers[0].Image)
		n.running("first", "")
		c.awaitEvent(t, system, "kuik-mesh-settings", "RegistryBypassed", alias)
		assert.Equal(t, name, n.pod("second", spec(name, node)).Spec.Containers[0].Image)
		assert.Equal(t, alias+"/another", n.admitted(alias+"/another"))
		assert.Equal(t, app.rewritten(), n.admitted(app.name))
		n.running("second", "")
		neverFailed(t, n, "second")
	})

	t.Run("a node whose runtime cannot use the endpoint", func(t *testing.T) {
		const node = "node3"
		n := c.newTenant(t, "2")
		peer, err := c.peerOn(t.Context(), node)
		require.NoError(t, err)
		firewall := func(action string) {
			for _, tables := range []string{"iptables", "ip6tables"} {
				c.control(t, "exec", node, tables, action, "OUTPUT", "-o", "lo", "-p", "tcp", "--dport", "7439", "-j", "REJECT")
			}
		}
		firewall("-I")
		t.Cleanup(func() {
			firewall("-D")
			must(t, "kubectl", "annotate", "pod", "-n", system, peer.Name, "kuik-mesh.io/bypassed-")
		})
		n.pod("first", spec(app.name, node))
		c.awaitEvent(t, system, peer.Name, "NodeBypassed", node)

		for _, target := range []string{node, "node4"} {
			s := spec(app.name, "")
			s.NodeSelector = map[string]string{corev1.LabelHostname: target}
			assert.Equal(t, app.rewritten(), n.pod(target, s).Spec.Containers[0].Image, "its node is not known yet")
		}
		assert.Equal(t, app.name, n.running(node, node).Spec.Containers[0].Image)
		assert.Equal(t, app.rewritten(), n.running("node4", "node4").Spec.Containers[0].Image)
		neverFailed(t, n, node)
	})
}
