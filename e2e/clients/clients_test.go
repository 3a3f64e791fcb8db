//go:build e2e

package clients

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/tools"
)

// target is a repository at an upstream.
type target struct {
	upstream   *upstream
	repository string
}

// client is a real program on a peer's host. Each call starts with nothing cached.
type client interface {
	// pull fetches a complete image by ":tag" or "@digest", and returns its digest.
	pull(t *testing.T, from target, reference string, as credential) (digest.Digest, error)
	// blob fetches one blob from a repository that has the tag v1, and returns the digest of what came.
	blob(t *testing.T, from target, d digest.Digest, as credential) (digest.Digest, error)
}

type namedClient struct {
	name string
	client
}

func clientsOf(t *testing.T, peer *mesh.Peer) []namedClient {
	t.Helper()
	runtime := startContainerd(t, peer)
	binary, err := tools.Crane(t.Context())
	require.NoError(t, err)
	return []namedClient{
		{"containerd", containerd{peer: peer, daemon: runtime}},
		{"containerd as mirror", containerd{peer: peer, daemon: runtime, mirror: true}},
		{"crane", crane{peer, binary}},
		{"skopeo", skopeo{peer}},
	}
}

func localhost(peer *mesh.Peer) string {
	return strings.Replace(peer.Endpoint, "127.0.0.1", "localhost", 1)
}

// rewritten is the repository's name as a pod would have it.
func rewritten(peer *mesh.Peer, from target) string {
	return localhost(peer) + "/" + strings.ReplaceAll(from.upstream.Address, ":", "__") + "/" + from.repository
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

type containerd struct {
	peer   *mesh.Peer
	daemon *tools.Containerd
	// mirror keeps the image's name, and names the peer in hosts.toml.
	mirror bool
}

func startContainerd(t *testing.T, peer *mesh.Peer) *tools.Containerd {
	t.Helper()
	daemon, err := tools.StartContainerd(t.Context(), peer.Host, filepath.Join(mesh.Dir(t), "containerd"), "")
	require.NoError(t, err)
	t.Cleanup(daemon.Kill)
	return daemon
}

// fetch runs a command of ctr in a new namespace, with the options and name that reach the image.
func (c containerd) fetch(
	t *testing.T, command string, from target, reference string, as credential,
) (namespace, image, output string, err error) {
	t.Helper()
	words := strings.Fields(command)
	if as != anonymous {
		words = append(words, "--user", as.String())
	}
	if c.mirror {
		hosts, err := c.daemon.Mirror(from.upstream.Address, from.upstream.url(), "http://"+localhost(c.peer))
		require.NoError(t, err)
		words, image = append(words, "--hosts-dir", hosts), from.upstream.Address+"/"+from.repository+reference
	} else {
		words, image = append(words, "--plain-http"), rewritten(c.peer, from)+reference
	}
	namespace = "test-" + strings.ToLower(rand.Text())
	output, err = c.daemon.Ctr(bounded(t), namespace, append(words, image)...)
	return namespace, image, output, err
}

func (c containerd) pull(t *testing.T, from target, reference string, as credential) (digest.Digest, error) {
	namespace, _, _, err := c.fetch(t, "content fetch", from, reference, as)
	if err != nil {
		return "", err
	}
	listed, err := c.daemon.Ctr(bounded(t), namespace, "images", "list")
	require.NoError(t, err)
	_, row, _ := strings.Cut(listed, "\n")
	return digest.Parse(strings.Fields(row)[2])
}

// blob relies on containerd looking among the blobs for a digest that is no manifest.
func (c containerd) blob(t *testing.T, from target, d digest.Digest, as credential) (digest.Digest, error) {
	_, _, content, err := c.fetch(t, "content fetch-object", from, "@"+d.String(), as)
	return digest.FromString(content), err
}

// pullAndRun returns what the image printed.
func (c containerd) pullAndRun(t *testing.T, from target, reference string, as credential) string {
	t.Helper()
	namespace, image, _, err := c.fetch(t, "images pull --snapshotter native", from, reference, as)
	require.NoError(t, err)
	printed, err := c.daemon.Run(bounded(t), namespace, image)
	require.NoError(t, err)
	return printed
}

// runIn runs a program in the directory dir, which is also its home and has its only credential.
func runIn(t *testing.T, dir string, peer *mesh.Peer, as credential, program string, words ...string) (string, error) {
	t.Helper()
	config := `{"auths":{}}`
	if as != anonymous {
		config = fmt.Sprintf(`{"auths":{%q:{"auth":%q}}}`, localhost(peer), base64.StdEncoding.EncodeToString([]byte(as.String())))
	}
	file := filepath.Join(dir, "config.json")
	require.NoError(t, os.WriteFile(file, []byte(config), 0o600))
	cmd := exec.CommandContext(bounded(t), program, words...)
	cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir, "DOCKER_CONFIG=" + dir, "REGISTRY_AUTH_FILE=" + file}
	return proc.Output(peer.Host, cmd)
}

type crane struct {
	peer   *mesh.Peer
	binary string
}

func (c crane) pull(t *testing.T, from target, reference string, as credential) (digest.Digest, error) {
	dir := t.TempDir()
	if _, err := runIn(t, dir, c.peer, as, c.binary, "pull", "--format", "oci", rewritten(c.peer, from)+reference, "layout"); err != nil {
		return "", err
	}
	index, err := os.ReadFile(filepath.Join(dir, "layout", "index.json"))
	require.NoError(t, err)
	return digest.Parse(string(digest.DigestRegexp.Find(index)))
}

func (c crane) blob(t *testing.T, from target, d digest.Digest, as credential) (digest.Digest, error) {
	content, err := runIn(t, t.TempDir(), c.peer, as, c.binary, "blob", rewritten(c.peer, from)+"@"+d.String())
	return digest.FromString(content), err
}

type skopeo struct{ peer *mesh.Peer }

func (s skopeo) pull(t *testing.T, from target, reference string, as credential) (digest.Digest, error) {
	dir := t.TempDir()
	_, err := runIn(t, dir, s.peer, as, "skopeo", "--insecure-policy", "copy", "--all", "--src-tls-verify=false",
		"docker://"+rewritten(s.peer, from)+reference, "dir:copy")
	if err != nil {
		return "", err
	}
	return digestOfFile(t, filepath.Join(dir, "copy", "manifest.json")), nil
}

func (s skopeo) blob(t *testing.T, from target, d digest.Digest, as credential) (digest.Digest, error) {
	dir := t.TempDir()
	_, err := runIn(t, dir, s.peer, as, "skopeo", "--insecure-policy", "layers", "--tls-verify=false",
		"docker://"+rewritten(s.peer, from)+":v1", d.String())
	if err != nil {
		return "", err
	}
	files, err := filepath.Glob(filepath.Join(dir, "layers-*", d.Encoded()))
	require.NoError(t, err)
	require.Len(t, files, 1)
	return digestOfFile(t, files[0]), nil
}

func digestOfFile(t *testing.T, name string) digest.Digest {
	t.Helper()
	content, err := os.ReadFile(name)
	require.NoError(t, err)
	return digest.FromBytes(content)
}
