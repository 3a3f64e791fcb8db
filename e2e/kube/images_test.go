//go:build e2e

package kube

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"
)

const privateRegistry = "registry.test:5000"

type image struct{ name, digest string }

func (i image) rewritten() string { return endpoint + strings.Replace(i.name, ":5000/", "__5000/", 1) }

func (i image) byDigest() string { return i.name[:strings.LastIndex(i.name, ":")] + "@" + i.digest }

type credential struct{ user, password string }

func (l credential) dockerConfig(key string) []byte {
	return fmt.Appendf(nil, `{"auths": {%q: {"auth": %q}}}`, key, base64.StdEncoding.EncodeToString([]byte(l.user+":"+l.password)))
}

// newCredential returns one that the private registry accepts.
func (c *cluster) newCredential(t testing.TB) credential {
	t.Helper()
	l := credential{unique(), rand.Text()}
	hash, err := bcrypt.GenerateFromPassword([]byte(l.password), bcrypt.MinCost)
	require.NoError(t, err)
	file, err := os.OpenFile(filepath.Join(c.dir, "htpasswd"), os.O_APPEND|os.O_WRONLY, 0)
	require.NoError(t, err)
	defer file.Close()
	_, err = fmt.Fprintf(file, "%s:%s\n", l.user, hash)
	require.NoError(t, err)
	return l
}

func unique() string { return strings.ToLower(rand.Text()[:8]) }

// newImage pushes one that sleeps, to a repository of its own.
func (c *cluster) newImage(t testing.TB) image {
	t.Helper()
	return c.push(t, c.registry+"/app-"+unique()+":v1", credential{}, nil)
}

func (c *cluster) newPrivateImage(t testing.TB, as credential) image {
	t.Helper()
	return c.push(t, privateRegistry+"/team/app-"+unique()+":v1", as, nil)
}

// push makes a new image of busybox, random bytes and the given programs.
func (c *cluster) push(t testing.TB, name string, as credential, programs map[string]string) image {
	t.Helper()
	busybox, err := os.ReadFile("/bin/busybox")
	require.NoError(t, err)
	files := map[string][]byte{"bin/sleep": busybox, "bin/sh": busybox}
	for path, text := range programs {
		files[path] = []byte(text)
	}
	return c.pushFiles(t, name, as, files)
}

// pushBare makes a new image with no program in it, not even the one that it says to run.
func (c *cluster) pushBare(t testing.TB, name string, as credential) image {
	t.Helper()
	return c.pushFiles(t, name, as, map[string][]byte{})
}

func (c *cluster) pushFiles(t testing.TB, name string, as credential, files map[string][]byte) image {
	t.Helper()
	files["noise"] = make([]byte, 2<<20)
	_, _ = rand.Read(files["noise"])
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for path, content := range files {
		require.NoError(t, writer.WriteHeader(&tar.Header{Name: path, Mode: 0o755, Size: int64(len(content))}))
		_, err := writer.Write(content)
		require.NoError(t, err)
	}
	require.NoError(t, writer.Close())
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil })
	require.NoError(t, err)
	built, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Cmd: []string{"/bin/sleep", "inf"}, Env: []string{"PATH=/bin"}},
	})
	require.NoError(t, err)
	built, err = mutate.AppendLayers(built, layer)
	require.NoError(t, err)
	if c.dir == "" {
		require.NoError(t, crane.Push(built, name))
		digest, err := built.Digest()
		require.NoError(t, err)
		return image{name, digest.String()}
	}
	dir := t.TempDir()
	require.NoError(t, crane.Save(built, name, dir+"/image.tar"))
	if as != (credential{}) {
		require.NoError(t, os.WriteFile(dir+"/config.json", as.dockerConfig(privateRegistry), 0o600))
	}
	_, digest, _ := strings.Cut(c.control(t, "exec", "cp", "env", "DOCKER_CONFIG="+dir, "crane", "push", dir+"/image.tar", name), "@")
	return image{name, digest}
}

// fetch pulls with a node's containerd, and forgets the result so that the next time fetches every byte again.
func fetch(node string, image image) error {
	_, err := run(testbedScript, "exec", node, "sh", "-c",
		`ctr -n e2e content fetch --plain-http "$0" && ctr -n e2e images rm --sync "$0"`, image.rewritten())
	return err
}
