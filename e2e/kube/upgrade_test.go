//go:build e2e

package kube

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
)

// whilePulling runs change while every node pulls the images in turn, and fails if any pull does.
func (c *cluster) whilePulling(t *testing.T, images []image, change func()) {
	var pulls atomic.Int64
	var pullers sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer func() {
		stop()
		pullers.Wait()
		assert.Greater(t, pulls.Load(), int64(len(c.nodes)))
		t.Logf("%d pulls", pulls.Load())
	}()
	for _, node := range c.nodes {
		pullers.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				if !assert.NoError(t, fetch(node, images[i%len(images)])) {
					return
				}
				pulls.Add(1)
				time.Sleep(100 * time.Millisecond) // the kubelets need the cores too
			}
		})
	}
	change()
}

func TestUpgradesFailNoPull(t *testing.T) {
	c := testbed(t)
	n := c.newTenant(t, "2")
	images := []image{c.newImage(t), c.newImage(t)}
	for _, app := range images {
		n.deployment("idle-"+unique(), 0, spec(app.name, ""))
	}
	crashing := c.push(t, "registry.test/kuik-mesh:crash", credential{}, map[string]string{
		"bin/kuik-peer": "#!/bin/sh\nexit 2\n", "bin/kuik-controller": "#!/bin/sh\nexit 2\n",
	})
	c.control(t, "exec", "cp", "crane", "pull", crashing.name, c.dir+"/crash.tar")
	c.control(t, "load", c.dir+"/crash.tar")
	for _, app := range images {
		c.awaitCached(t, app, c.pinnedWith(2))
	}
	c.stopRegistry(t)
	peerNames := func() []string {
		pods, err := c.podsOf(t.Context(), "peer")
		require.NoError(t, err)
		var names []string
		for _, pod := range pods {
			names = append(names, pod.Name)
		}
		return names
	}

	t.Run("rolling", func(t *testing.T) {
		before := peerNames()
		c.whilePulling(t, images, func() {
			must(t, c.helm("--set", "peer.podAnnotations.upgrade=x"+unique())...)
			must(t, "kubectl", "rollout", "status", "-n", system, "daemonset/kuik-mesh-peer", "--timeout=4m")
			c.awaitHealthy(t)
		})
		for _, name := range peerNames() {
			assert.NotContains(t, before, name)
		}
	})

	for _, bad := range []struct {
		name, value string
		// takesOver is true if the release gets as far as taking the sockets.
		takesOver bool
	}{
		{"crashing at once", "image.tag=crash", false},
		{"crashing after the handover", "peer.extraArgs={--registry-ca=/missing.pem}", true},
	} {
		t.Run(bad.name, func(t *testing.T) {
			before := peerNames()
			c.whilePulling(t, images, func() {
				must(t, "helm", "upgrade", release, chart, "-n", system, "--reuse-values", "--set", bad.value)
				eventually(t, waitTimeout, func(ctx context.Context) error {
					pods, err := c.podsOf(ctx, "peer")
					return errors.Join(err, expect(slices.ContainsFunc(pods, func(pod corev1.Pod) bool {
						return !slices.Contains(before, pod.Name) && len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].RestartCount > 0
					}), "no new peer has crashed"))
				})
				must(t, "helm", "rollback", release, "-n", system, "--wait")
				c.awaitHealthy(t)
			})
			assert.Equal(t, before, peerNames())
			logs := must(t, "kubectl", "logs", "-n", system, "-l", "app.kubernetes.io/component=peer", "--tail=-1")
			assert.Equal(t, bad.takesOver, strings.Contains(logs, "serves again"))
		})
	}
}
