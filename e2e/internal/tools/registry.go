package tools

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
)

// Registry is a running docker-registry.
type Registry struct {
	*proc.Process
	// Address is HOST:PORT.
	Address string
}

// StartRegistry runs docker-registry on a host, with its data and log in the new directory dir.
// Each setting overrides one of its configuration, as in "HTTP_TLS_KEY=file".
func StartRegistry(ctx context.Context, host *netlab.Host, dir string, settings ...string) (*Registry, error) {
	probe, err := host.Listen()
	if err != nil {
		return nil, err
	}
	address := probe.Addr().String()
	probe.Close()
	config := filepath.Join(dir, "config.yml")
	text := fmt.Sprintf(`version: 0.1
log: {level: warn}
storage:
  filesystem: {rootdirectory: %q}
  delete: {enabled: true}
http: {addr: %q, secret: not-load-balanced}
`, filepath.Join(dir, "data"), address)
	if err := writeFile(config, text); err != nil {
		return nil, err
	}
	cmd := exec.Command("docker-registry", "serve", config)
	for _, setting := range settings {
		cmd.Env = append(cmd.Env, "REGISTRY_"+setting)
	}
	process, err := proc.Start(host, dir+".log", cmd)
	if err != nil {
		return nil, err
	}
	return &Registry{Process: process, Address: address}, process.AwaitReady(ctx, func(ctx context.Context) error {
		conn, err := host.DialContext(ctx, "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

func writeFile(name, text string) error {
	if err := os.MkdirAll(filepath.Dir(name), 0o700); err != nil {
		return err
	}
	return os.WriteFile(name, []byte(text), 0o600)
}
