package runtimes

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// Check checks that each runtime on the node whose files are under root can pull from endpoint.
func Check(root fs.FS, endpoint string) []api.Check {
	var checks []api.Check
	// k3s and RKE2 use the same socket path, so the config file tells them apart.
	for _, c := range []containerd{
		{"run/containerd/containerd.sock", "etc/containerd/config.toml", false},
		{"run/k3s/containerd/containerd.sock", "var/lib/rancher/k3s/agent/etc/containerd/config.toml", true},
		{"run/k3s/containerd/containerd.sock", "var/lib/rancher/rke2/agent/etc/containerd/config.toml", true},
	} {
		if exists(root, c.socket) && (!c.generated || exists(root, c.config)) {
			checks = append(checks, c.check(root, endpoint))
		}
	}
	if exists(root, "run/crio/crio.sock") || exists(root, "var/run/crio/crio.sock") {
		checks = append(checks, checkCRIO(root, endpoint))
	}
	return checks
}

func finding(result api.Result, cure, format string, args ...any) api.Check {
	return api.Check{Step: api.StepRuntime, Result: result, Message: fmt.Sprintf(format, args...), Cure: cure}
}

func unreadable(name string, err error) api.Check {
	cure := "Fix that file."
	if errors.Is(err, fs.ErrPermission) {
		cure = "Run this as root."
	}
	return finding(api.ResultWarning, cure, "/%s cannot be read: %v", name, err)
}
