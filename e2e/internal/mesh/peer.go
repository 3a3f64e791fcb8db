package mesh

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// Peer is one kuik-peer, which may be started and stopped many times.
type Peer struct {
	Name, Zone string
	Host       *netlab.Host
	// Endpoint and StatusAddress are on the host's loopback.
	Endpoint, StatusAddress, MeshAddress string
	DataDir, SecretFile, LogFile         string
	// Binary and Flags are those of the next start.
	Binary string
	Flags  []string
	// Cgroup, unless it is nil, is where the next process runs.
	Cgroup *proc.Cgroup
	// API calls the status port with the mesh's first secret, also across a partition.
	API *api.Client

	env      []string
	exposed  string
	unexpose func()
	process  atomic.Pointer[proc.Process]
}

func newPeer(config Config, name string, host *netlab.Host, port int, secretText []byte) (*Peer, error) {
	base := filepath.Join(config.Dir, name)
	p := &Peer{
		Name: name, Host: host, Binary: config.Binary, env: config.Env,
		Endpoint:      fmt.Sprintf("127.0.0.1:%d", port),
		StatusAddress: fmt.Sprintf("127.0.0.1:%d", port+1),
		MeshAddress:   fmt.Sprintf("%s:%d", host.Address, port+2),
		DataDir:       base, SecretFile: base + ".secret", LogFile: base + ".log",
	}
	p.Flags = []string{
		"--name", name, "--data-dir", p.DataDir, "--secret-file", p.SecretFile,
		"--listen", p.Endpoint, "--status-listen", p.StatusAddress, "--mesh-listen", p.MeshAddress,
		"--min-free", "0", // or results would depend on how full the machine's disk is
	}
	for _, registry := range config.PlainHTTP {
		p.Flags = append(p.Flags, "--insecure-registry", registry)
	}
	p.Flags = append(p.Flags, config.Flags...)
	ring, err := secret.Parse(secretText)
	if err != nil {
		return nil, err
	}
	if err := p.WriteSecret(secretText); err != nil {
		return nil, err
	}
	p.exposed, p.unexpose, err = host.Expose(p.StatusAddress)
	if err != nil {
		return nil, err
	}
	p.API = api.NewClient(p.exposed, ring)
	return p, nil
}

func (p *Peer) String() string { return p.Name }

// BlobPort is the last of the peer's three mesh ports.
func (p *Peer) BlobPort() int { return int(netip.MustParseAddrPort(p.MeshAddress).Port()) + 2 }

// DropFlag leaves a flag at its default from the next start on.
func (p *Peer) DropFlag(name string) {
	at := slices.Index(p.Flags, name)
	p.Flags = slices.Delete(p.Flags, at, at+2)
}

// WriteSecret replaces the peer's secret file in one step, as the kubelet does.
func (p *Peer) WriteSecret(text []byte) error {
	if err := os.WriteFile(p.SecretFile+".new", text, 0o600); err != nil {
		return err
	}
	return os.Rename(p.SecretFile+".new", p.SecretFile)
}

// Start starts the peer and waits until it says that it is ready.
func (p *Peer) Start(ctx context.Context) error {
	command := exec.Command
	if p.Cgroup != nil {
		command = p.Cgroup.Command
	}
	serve := command(p.Binary, append([]string{"serve"}, p.Flags...)...)
	serve.Env = append(os.Environ(), p.env...)
	process, err := proc.Start(p.Host, p.LogFile, serve)
	if err != nil {
		return fmt.Errorf("%s: %w", p.Name, err)
	}
	p.process.Store(process)
	err = process.AwaitReady(ctx, func(ctx context.Context) error {
		_, err := p.Get(ctx, "/readyz")
		return err
	})
	if err != nil {
		return fmt.Errorf("%s: %w", p.Name, err)
	}
	return nil
}

// Process is the peer's latest process, or nil before the first start.
func (p *Peer) Process() *proc.Process { return p.process.Load() }

// Running reports whether the peer has a process, frozen or not.
func (p *Peer) Running() bool { return p.Process() != nil && p.Process().Running() }

// Kill ends the peer with SIGKILL.
func (p *Peer) Kill() {
	if p.Running() {
		p.Process().Kill()
	}
}

// Freeze makes the peer hang: its ports accept connections and nothing answers.
func (p *Peer) Freeze() error { return p.Process().Signal(syscall.SIGSTOP) }

// Thaw undoes Freeze.
func (p *Peer) Thaw() error { return p.Process().Signal(syscall.SIGCONT) }

// Command runs a kuik-peer command against this peer and returns what it printed.
func (p *Peer) Command(ctx context.Context, words ...string) (string, error) {
	words = append(words, "--addr", p.StatusAddress, "--secret-file", p.SecretFile)
	return proc.Output(p.Host, exec.CommandContext(ctx, p.Binary, words...))
}

// BlobFile is where the peer keeps a finished blob.
func (p *Peer) BlobFile(d digest.Digest) string {
	return filepath.Join(p.DataDir, "blobs", d.Algorithm().String(), d.Encoded())
}

// CheckBlob fails unless the peer's disk has the blob, intact.
func (p *Peer) CheckBlob(d digest.Digest) error {
	file, err := os.Open(p.BlobFile(d))
	if err != nil {
		return err
	}
	defer file.Close()
	found, err := d.Algorithm().FromReader(file)
	if err == nil && found != d {
		return errors.New(file.Name() + " is damaged")
	}
	return err
}
