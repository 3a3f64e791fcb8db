//go:build e2e

package fleet

import (
	"context"
	"fmt"
	mathrand "math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/surface"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/version"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const webhookPort, healthPort, metricsPort = ":19443", ":18081", ":18080"

// mixedFleet is a hub and one member. Each has the controller of one version and the peers of the other.
type mixedFleet struct {
	hub, member *cluster
	registries  *origin.Named
	upstream    *origin.Origin
	receiver    *notificationReceiver
	token       string
	// placed are the images of all rounds so far.
	placed []origin.Image
}

// The second round swaps all versions and keeps all data, which upgrades the hub's controller and rolls back the member's.
func TestCompatControllers(t *testing.T) {
	runtimelog.SetLogger(logr.Discard())
	version.EachRelease(t, func(t *testing.T, release, checkout version.Version) {
		f := newMixedFleet(t)
		paths, err := surface.Paths(release.Source)
		require.NoError(t, err)

		f.start(t, release, checkout)
		f.member.awaitEvent(t, "kuik-mesh-settings", "HubUnavailable", "has not accepted")
		f.hub.patchMember(t, f.member.name, `{"spec": {"accepted": true}}`)
		f.exercise(t, "first")
		released := f.observeHub(t, "first", paths)

		together(t, f.hub.stopPrograms, f.member.stopPrograms)
		f.start(t, checkout, release)
		f.exercise(t, "second")
		surface.Check(t, released, f.observeHub(t, "second", paths))
	})
}

func newMixedFleet(t *testing.T) *mixedFleet {
	// Each cluster has a lab of its own, because a lab names the programs.
	hubLab := lab{TB: t, dir: mesh.Dir(t), network: 1 + mathrand.IntN(250)}
	memberLab := hubLab
	hubLab.must(run("", "../testbed/cluster", "install"))
	f := &mixedFleet{
		hub: hubLab.cluster("hub", 1), member: memberLab.cluster("paris", 2),
		registries: origin.StartNamed(t, registry), receiver: startNotificationReceiver(t),
	}
	f.upstream = f.registries.At[registry]
	together(t, f.hub.boot, f.member.boot)
	for _, c := range []*cluster{f.hub, f.member} {
		require.NoError(t, c.apply(fmt.Sprintf(`
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Namespace, metadata: {name: %[1]s}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: shop}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {namespace: shop, name: default}}
  - {apiVersion: v1, kind: Secret, metadata: {namespace: %[1]s, name: hooks}, stringData: {secret: a-signing-key-of-enough-length}}`, system)))
		c.setPullSecret(t, c.name, "password")
	}
	return f
}

// start runs the hub's controller and the member's peers at one version, and the hub's peers and the member's controller at the other.
func (f *mixedFleet) start(t *testing.T, one, other version.Version) {
	const hubValues = `{fleet: {hub: {enabled: true, namespaces: [shop], heartbeat: 1s}}, notifications: {url: %q, secretName: hooks}}`
	require.NoError(t, f.hub.installVersion(one, fmt.Sprintf(hubValues, f.receiver.url)))
	if f.token == "" {
		f.token = f.hub.invite(t)
	}
	together(t, func() error { return f.hub.startPeersOf(other, f.registries.Env()) }, func() error {
		values := fmt.Sprintf(`fleet: {member: {hub: %q, name: %s, token: %q}}`, f.hub.controllerAddress(0)+hubPort, f.member.name, f.token)
		if err := f.member.installVersion(other, values); err != nil {
			return err
		}
		// Their proxy has no registry, so images can only come from the hub.
		return f.member.startPeersOf(one, origin.StartNamed(t).Env())
	})
}

// installVersion applies a version's chart, and starts its controller with the Deployment's arguments and rights.
func (c *cluster) installVersion(v version.Version, values string) error {
	ctx := c.lab.Context()
	objects, err := run(values, tool("helm"), "template", "kuik-mesh", v.Chart(), "-n", system, "--no-hooks", "--include-crds",
		"--kube-version", "1.34.0", "--set", "image.repository=registry.example/kuik-mesh,ports.status="+statusPort, "-f", "-")
	if err != nil {
		return err
	}
	if err := c.apply(objects); err != nil {
		return err
	}
	lists := []client.ObjectList{&v1alpha1.ImageSetList{}, &v1alpha1.CachedImageList{}}
	if c.name == "hub" {
		lists = append(lists, &v1alpha1.MemberClusterList{})
	}
	for _, list := range lists {
		if err := poll.Until(ctx, waitTimeout, func(ctx context.Context) error { return c.List(ctx, list) }); err != nil {
			return err
		}
	}
	var deployment appsv1.Deployment
	if err := c.Get(ctx, ours("controller"), &deployment); err != nil {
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
	at := c.controllerAddress(0)
	words := slices.Concat(
		[]string{v.Program("kuik-controller"), "serve", "--kubeconfig", kubeconfig}, deployment.Spec.Template.Spec.Containers[0].Args,
		[]string{"--webhook-listen", at + webhookPort, "--health-listen", at + healthPort, "--metrics-listen", at + metricsPort, "--linger", "0s"})
	if c.name == "hub" {
		words = append(words, "--hub-listen", at+hubPort)
	}
	process, err := c.lab.start(c.name+"-controller", nil, words...)
	c.controllers = []*proc.Process{process}
	c.lab.programs = v.Bin
	return err
}

// startPeersOf leaves the lab's programs as they were, so that commands stay at the controller's version.
func (c *cluster) startPeersOf(v version.Version, env []string) error {
	controllerPrograms := c.lab.programs
	defer func() { c.lab.programs = controllerPrograms }()
	c.lab.programs = v.Bin
	return c.startPeers(2, env)
}

// stopPrograms stops the controller and the peers in good order, and deletes the peers' pods.
func (c *cluster) stopPrograms() error {
	processes := c.controllers
	for _, p := range c.peers {
		processes = append(processes, p.Process)
	}
	c.controllers, c.peers = nil, nil
	for _, process := range processes {
		if err := process.Signal(syscall.SIGTERM); err != nil {
			return err
		}
		if err := process.Wait(waitTimeout); err != nil {
			return err
		}
	}
	return c.DeleteAllOf(c.lab.Context(), &corev1.Pod{}, client.InNamespace(system), client.GracePeriodSeconds(0))
}

// exercise has the controllers fetch, pin, carry, list and unpin images through their peers.
func (f *mixedFleet) exercise(t *testing.T, round string) {
	f.upstream.Fail(testregistry.Healthy)
	public, private := f.upstream.PushNew("shop/"+round, "v1", mib), f.upstream.PushNew("shop/"+round+"-private", "v1", mib)
	temporary := f.upstream.PushNew("shop/"+round+"-temporary", "v1", 1000)
	f.upstream.Restrict(private.Repository, "hub:password")
	const spec = `{images: [%s], replicas: 2, imagePullSecrets: [{name: login}], placement: {}}`
	require.NoError(t, f.hub.apply(setText(round, fmt.Sprintf(spec, nameOf(public)+", "+nameOf(private)))+
		setText(round+"-temporary", fmt.Sprintf(spec, nameOf(temporary)))))
	for _, name := range []string{round, round + "-temporary"} {
		f.hub.awaitSet(t, name, states(f.member.name+":Ready"))
		f.hub.awaitSet(t, name, says("Ready"))
	}
	f.placed = append(f.placed, public, private)

	f.upstream.Fail(testregistry.Down)
	f.hub.lab.must(f.hub.kubectl("", "delete", "-n", "shop", "--wait=false", "imageset", round+"-temporary"))
	for _, c := range []*cluster{f.hub, f.member} {
		for _, image := range f.placed {
			c.awaitPinned(t, image, true)
			c.awaitCachedImage(t, image)
			for _, p := range c.peers {
				got, err := p.client(registry+"/"+image.Repository, c.name+":password").Pull(t.Context(), image.Tag)
				require.NoError(t, err, "in %s", c.name)
				assert.Equal(t, image.Digest, got, "in %s", c.name)
			}
		}
		_, err := c.peers[0].client(registry+"/"+private.Repository, "").Pull(t.Context(), private.Tag)
		assert.Error(t, err, "the private image is public in %s", c.name)
		c.awaitPinned(t, temporary, false)
	}
	f.upstream.Fail(testregistry.Healthy)
}

func (c *cluster) awaitPinned(t *testing.T, image origin.Image, pinned bool) {
	t.Helper()
	await(t, func(ctx context.Context) error {
		listed, err := c.peers[0].Images(ctx)
		matches := func(row api.Image) bool { return row.Digest == image.Digest.String() && row.Pinned == pinned }
		if err != nil || slices.ContainsFunc(listed.Images, matches) {
			return err
		}
		return fmt.Errorf("in %s, %s should have pinned=%t: %+v", c.name, nameOf(image), pinned, listed)
	})
}

func (c *cluster) awaitCachedImage(t *testing.T, image origin.Image) {
	t.Helper()
	await(t, func(ctx context.Context) error {
		var list v1alpha1.CachedImageList
		err := c.List(ctx, &list)
		matches := func(cached v1alpha1.CachedImage) bool {
			return cached.Status.Digest == image.Digest.String() && len(cached.Status.Holders) == len(c.peers)
		}
		if err != nil || slices.ContainsFunc(list.Items, matches) {
			return err
		}
		return fmt.Errorf("%s has no CachedImage with every peer as a holder of %s", c.name, nameOf(image))
	})
}
