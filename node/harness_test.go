package node_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	// eventually is far longer than anything takes, so that a busy machine fails no test.
	eventually = time.Minute
)

// cluster is real peers on real sockets, in this process.
type cluster struct {
	t      *testing.T
	up     *testregistry.Registry
	other  *testregistry.Registry
	secret string
	peers  []*peer
	adjust []func(*node.Config)
}

type peer struct {
	*node.Peer
	*cluster
	cfg              node.Config
	registry, status *httptest.Server
	api              *api.Client
	log              *logBuffer
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func newCluster(t *testing.T, peers int, adjust ...func(*node.Config)) *cluster {
	t.Helper()
	t.Parallel()
	c := &cluster{t: t, secret: filepath.Join(t.TempDir(), "secret"), adjust: adjust}
	for _, registry := range []**testregistry.Registry{&c.up, &c.other} {
		var err error
		*registry, err = testregistry.Start(testregistry.Options{})
		require.NoError(t, err)
		t.Cleanup((*registry).Close)
	}
	require.NoError(t, os.WriteFile(c.secret, secret.Generate(), 0o600))
	t.Cleanup(c.stopAll)
	for range peers {
		c.add()
	}
	c.awaitFormed()
	return c
}

func replicas(n int) func(*node.Config) { return func(cfg *node.Config) { cfg.Replicas = n } }

func maxSize(bytes int64) func(*node.Config) {
	return func(cfg *node.Config) { cfg.MaxSize = node.Size{Bytes: bytes} }
}

// add starts one more peer, in the next of three zones.
func (c *cluster) add(adjust ...func(*node.Config)) *peer {
	c.t.Helper()
	p := &peer{cluster: c, cfg: node.DefaultConfig(), log: &logBuffer{}}
	cfg, n := &p.cfg, len(c.peers)
	cfg.Name, cfg.Zone = "n"+strconv.Itoa(n), string(rune('a'+n%3))
	cfg.DataDir, cfg.SecretFile = filepath.Join(filepath.Dir(c.secret), cfg.Name), c.secret
	cfg.MaxSize, cfg.MinFree, cfg.Patience, cfg.RepairDelay = node.Size{Bytes: 1 << 30}, node.Size{}, 5*time.Second, time.Hour
	cfg.Upstream.Insecure = []string{c.up.Address(), c.up.StorageAddress(), c.other.Address()}
	cfg.Log = slog.New(slog.NewTextHandler(p.log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	for _, running := range c.running() {
		cfg.Join = append(cfg.Join, running.MeshAddress())
	}
	for _, change := range slices.Concat(c.adjust, adjust) {
		change(cfg)
	}
	c.peers = append(c.peers, p)
	// Ports below the ephemeral range stay free while the peer restarts.
	var err error
	for range 50 {
		cfg.MeshListen = "127.0.0.1:" + strconv.Itoa(10000+3*rand.IntN(3000))
		if err = p.open(); err == nil || !strings.Contains(err.Error(), "address already in use") {
			break
		}
	}
	require.NoError(c.t, err)
	return p
}

func (p *peer) open() (err error) {
	if p.Peer, err = node.Open(p.cfg); err != nil {
		return err
	}
	p.registry, p.status = httptest.NewServer(p.Registry()), httptest.NewServer(p.Status())
	ring, err := secret.Load(p.cfg.SecretFile)
	p.api = api.NewClient(p.status.Listener.Addr().String(), ring)
	return err
}

func (p *peer) start() { require.NoError(p.t, p.open()) }

// stop leaves the mesh in good order, and crash says nothing to anybody.
func (p *peer) stop()  { p.end(p.Close) }
func (p *peer) crash() { p.end(p.Release) }

func (p *peer) end(how func()) {
	how()
	for _, server := range []*httptest.Server{p.registry, p.status} {
		server.CloseClientConnections()
		server.Close()
	}
	p.Peer = nil
}

func (c *cluster) stopAll() {
	var stopping sync.WaitGroup
	for _, p := range c.running() {
		stopping.Go(p.crash)
	}
	stopping.Wait()
	for _, p := range c.peers {
		if c.t.Failed() {
			text := p.log.String()
			c.t.Logf("log of %s:\n%s", p.cfg.Name, text[max(0, len(text)-3000):])
		}
	}
}

func (c *cluster) running() []*peer {
	return slices.DeleteFunc(slices.Clone(c.peers), func(p *peer) bool { return p.Peer == nil })
}

func (c *cluster) named(name string) *peer {
	return c.peers[slices.IndexFunc(c.peers, func(p *peer) bool { return p.cfg.Name == name })]
}

func (c *cluster) await(what string, holds func() bool) {
	c.t.Helper()
	for deadline := time.Now().Add(eventually); !holds(); time.Sleep(20 * time.Millisecond) {
		require.True(c.t, time.Now().Before(deadline), "never happened: %s", what)
	}
}

func (c *cluster) awaitFormed() {
	c.t.Helper()
	c.await("every peer sees exactly the running ones", func() bool {
		return !slices.ContainsFunc(c.running(), func(p *peer) bool {
			alive := slices.DeleteFunc(p.Peers(), func(m api.Peer) bool { return m.State != "alive" && m.State != "draining" })
			return len(alive) != len(c.running()) || slices.ContainsFunc(alive, func(m api.Peer) bool { return m.Capacity == 0 })
		})
	})
}

// push puts a new image upstream as team/app:TAG, or in another repository given as REPO:TAG.
func (c *cluster) push(name string, spec testregistry.Spec) *testregistry.Image {
	repo, tag := split(name)
	return c.up.Push(repo, tag, testregistry.NewImage(spec))
}

func split(name string) (repo, tag string) {
	if repo, tag, found := strings.Cut(name, ":"); found && repo != "sha256" && repo != "sha512" {
		return repo, tag
	}
	return "team/app", name
}

func (c *cluster) fullName(name string) string {
	repo, tag := split(name)
	return fmt.Sprintf("%s/%s:%s", c.up.Address(), repo, tag)
}

func (p *peer) client(repo, login string) *testregistry.Client {
	return &testregistry.Client{Address: p.registry.Listener.Addr().String(), Repository: p.up.Prefix() + "/" + repo, Login: login}
}

func (p *peer) try(name, login string) (digest.Digest, error) {
	ctx, cancel := context.WithTimeout(p.t.Context(), eventually)
	defer cancel()
	repo, tag := split(name)
	return p.client(repo, login).Pull(ctx, tag)
}

func (p *peer) pullAs(login, name string, want *testregistry.Image) {
	p.t.Helper()
	got, err := p.try(name, login)
	require.NoError(p.t, err, "pulling %s on %s", name, p.cfg.Name)
	require.Equal(p.t, want.Digest, got, "pulling %s on %s", name, p.cfg.Name)
}

func (p *peer) pull(name string, want *testregistry.Image) {
	p.t.Helper()
	p.pullAs("", name, want)
}

// pullTogether returns a function that waits for the pulls.
func pullTogether(peers []*peer, name string, want *testregistry.Image) (wait func()) {
	var pulls sync.WaitGroup
	for _, p := range peers {
		pulls.Go(func() {
			got, err := p.try(name, "")
			assert.NoError(p.t, err, "on %s", p.cfg.Name)
			assert.Equal(p.t, want.Digest, got, "on %s", p.cfg.Name)
		})
	}
	return pulls.Wait
}

// listed returns the image's row in the whole mesh's list, which is empty if it has none.
func (c *cluster) listed(image *testregistry.Image) api.Image {
	c.t.Helper()
	all, err := c.running()[0].api.Images(c.t.Context())
	require.NoError(c.t, err)
	for _, row := range all.Images {
		if row.Digest == image.Digest.String() {
			return row
		}
	}
	return api.Image{}
}

func (c *cluster) awaitCopies(image *testregistry.Image, n int) []string {
	c.t.Helper()
	var holders []string
	c.await(fmt.Sprintf("%d copies", n), func() bool {
		holders = c.listed(image).Holders
		return len(holders) >= n
	})
	return holders
}

func (p *peer) problem(code api.Code) (api.Problem, bool) {
	p.t.Helper()
	status, err := p.api.Status(p.t.Context())
	require.NoError(p.t, err)
	at := slices.IndexFunc(status.Problems, func(problem api.Problem) bool { return problem.Code == code })
	if at < 0 {
		return api.Problem{}, false
	}
	return status.Problems[at], true
}

func (p *peer) awaitProblem(code api.Code) (problem api.Problem) {
	p.t.Helper()
	p.await(string(code), func() (found bool) {
		problem, found = p.problem(code)
		return found
	})
	return problem
}

func (p *peer) awaitHealthy() {
	p.t.Helper()
	p.await("health ok", func() bool {
		status, err := p.api.Status(p.t.Context())
		return err == nil && status.Health == api.HealthOK
	})
}

func (p *peer) pin(owner string, pins ...api.Pin) api.PinSet {
	p.t.Helper()
	set, err := p.api.SetPins(p.t.Context(), api.PinSet{Owner: owner, Pins: pins})
	require.NoError(p.t, err)
	return set
}

func get(t *testing.T, url string, header http.Header) (int, string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	request.Header, request.Host, request.Close = header, header.Get("Host"), true
	response, err := (&http.Client{Transport: &http.Transport{DialContext: (&net.Dialer{}).DialContext}}).Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return response.StatusCode, string(body)
}

func (p *peer) metric(series string) float64 {
	p.t.Helper()
	_, text := get(p.t, p.status.URL+"/metrics", http.Header{})
	for line := range strings.Lines(text) {
		if value, found := strings.CutPrefix(line, series+" "); found {
			number, err := strconv.ParseFloat(strings.TrimSpace(value), 64)
			require.NoError(p.t, err)
			return number
		}
	}
	return 0
}

func (p *peer) blobPath(d digest.Digest) string {
	return filepath.Join(p.cfg.DataDir, "blobs", d.Algorithm().String(), d.Encoded())
}

func (p *peer) stores(d digest.Digest) bool {
	_, err := os.Stat(p.blobPath(d))
	return err == nil
}

func (p *peer) files() (paths []string, bytes int64) {
	_ = filepath.Walk(p.cfg.DataDir, func(path string, info os.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() { // files come and go while we look
			paths, bytes = append(paths, path), bytes+info.Size()
		}
		return nil
	})
	return paths, bytes
}

func (p *peer) removeBlob(d digest.Digest) {
	p.t.Helper()
	require.NoError(p.t, os.Remove(p.blobPath(d)))
}
