//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

// pod runs serve as the chart does, and returns once its own probe passes or it has failed.
func pod(t *testing.T, dir, name string, port int, flags ...string) (stop func(), err error) {
	probe := "--probe-socket=" + filepath.Join(dir, name)
	root := rootCommand()
	root.SetErr(t.Output())
	root.SetArgs(append([]string{
		"serve", "--handover", probe, "--name=n", "--min-free=0", "--data-dir=" + filepath.Join(dir, "data"),
		fmt.Sprint("--listen=127.0.0.1:", port), fmt.Sprint("--status-listen=127.0.0.1:", port+1),
		fmt.Sprint("--mesh-listen=127.0.0.1:", port+2),
	}, flags...))
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- root.ExecuteContext(ctx) }()
	for {
		select {
		case err := <-ended:
			cancel()
			return nil, err
		case <-time.After(10 * time.Millisecond):
		}
		if _, err := runCommand(t, "probe", probe); err == nil {
			stop = sync.OnceFunc(func() {
				cancel()
				assert.NoError(t, <-ended)
			})
			t.Cleanup(stop)
			return stop, nil
		}
	}
}

func TestAPrivateDownloadSurvivesAnUpgrade(t *testing.T) {
	up, err := testregistry.Start(testregistry.Options{})
	require.NoError(t, err)
	defer up.Close()
	image := up.Push("app", "v1", testregistry.NewImage(testregistry.Spec{Layers: []int64{8 << 20}}))
	up.Restrict("app", "user:password")
	gate := up.Hold(image.Largest.Digest, 4<<20)
	defer gate.Release()
	dir, err := os.MkdirTemp("", "pod") // t.TempDir can be too long for a socket
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	insecure := "--insecure-registry=" + up.Address()

	var port int
	var stopOld func()
	for range 50 {
		port = 19000 + 5*rand.IntN(190)
		if stopOld, err = pod(t, dir, "old", port, insecure); err == nil || !strings.Contains(err.Error(), "address already in use") {
			break
		}
	}
	require.NoError(t, err)
	client := testregistry.Client{Address: fmt.Sprint("127.0.0.1:", port), Repository: up.Prefix() + "/app", Login: "user:password"}
	_, err = client.Resolve(t.Context(), "v1")
	require.NoError(t, err)
	response, err := client.Open(t.Context(), http.MethodGet, "blobs/"+image.Largest.Digest.String(), nil)
	require.NoError(t, err)
	defer response.Body.Close()
	received := digest.Canonical.Digester()
	_, err = io.CopyN(received.Hash(), response.Body, 1<<20)
	require.NoError(t, err)
	<-gate.Reached()

	_, err = pod(t, dir, "bad", port, "--registry-ca="+filepath.Join(dir, "missing.pem"))
	require.ErrorContains(t, err, "missing.pem")
	_, err = runCommand(t, "probe", "--probe-socket="+filepath.Join(dir, "bad"))
	require.Error(t, err, "the old pod passed the new one's probe")
	_, err = client.Resolve(t.Context(), "v1")
	require.NoError(t, err, "the old pod did not take over again")

	_, err = pod(t, dir, "new", port, insecure)
	require.NoError(t, err)
	gate.Release()
	_, err = io.Copy(received.Hash(), response.Body)
	require.NoError(t, err)
	assert.Equal(t, image.Largest.Digest, received.Digest())

	_, err = runCommand(t, "probe", "--probe-socket="+filepath.Join(dir, "old"))
	require.NoError(t, err, "a pod that stands by must not be restarted")
	stopOld()
	_, err = client.Pull(t.Context(), "v1")
	assert.NoError(t, err)
}
