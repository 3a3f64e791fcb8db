package controller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fleet/hub"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fleet/member"
)

// HubConfig makes the cluster a hub, if Listen is set.
type HubConfig struct {
	Listen string
	// Namespaces are those whose ImageSets may be placed.
	Namespaces []string
	Heartbeat  time.Duration
}

// MemberConfig makes the cluster a member of a fleet, if Hub is set.
type MemberConfig struct {
	// Hub is HOST:PORT.
	Hub, Name, Version string
	Labels             map[string]string
	// Mode is Pull or Push.
	Mode                             string
	AllowedImages, AllowedNamespaces []string
}

func (c HubConfig) check() error {
	if c.Listen != "" && (c.Heartbeat < time.Second || c.Heartbeat > link.LongestHeartbeat) {
		return fmt.Errorf("the hub's heartbeat is %s; give 1s to %s", c.Heartbeat, link.LongestHeartbeat)
	}
	return nil
}

func (c MemberConfig) check() error {
	if c.Hub == "" {
		return nil
	}
	if _, port, err := net.SplitHostPort(c.Hub); err != nil || port == "" {
		return fmt.Errorf("%q is not a hub's address; give HOST:PORT", c.Hub)
	}
	if mode := v1alpha1.Mode(c.Mode); mode != v1alpha1.ModePull && mode != v1alpha1.ModePush {
		return fmt.Errorf("the member's mode is %q; give Pull or Push", c.Mode)
	}
	return cmp.Or(link.CheckName(c.Name), link.CheckLabels(c.Labels))
}

// addHub runs a hub that serves its members at address.
func addHub(ctx context.Context, run *runner, h *hub.Hub, address string) error {
	// The port opens only after the sync, so that a load balancer passes over a pod that cannot answer yet.
	serve := func(ctx context.Context) error {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return fmt.Errorf("listening for members: %w", err)
		}
		return h.Serve(ctx, listener)
	}
	changed := onAny(func(client.Object) { h.Changed.Notify() })
	return errors.Join(
		run.watch(ctx, run.mgr.GetCache(), &v1alpha1.MemberCluster{}, changed),
		run.watch(ctx, run.mgr.GetCache(), &v1alpha1.ImageSet{}, changed),
		run.always(run.afterSync(h.Plan), run.afterSync(serve)),
		run.asLeader(h.Lead),
	)
}

// addMember runs this cluster's side of its link to a hub.
func addMember(run *runner, config Config, dependencies member.Dependencies) (*member.Member, error) {
	c := config.Member
	limits, err := member.NewLimits(c.AllowedImages, c.AllowedNamespaces)
	if err != nil {
		return nil, err
	}
	m := member.New(member.Options{
		Release: config.release(), Hub: c.Hub, Name: c.Name, Version: c.Version, Labels: c.Labels, Mode: v1alpha1.Mode(c.Mode),
		Limits: limits, Log: config.Log,
	}, dependencies)
	return m, run.asLeader(m.Run)
}
