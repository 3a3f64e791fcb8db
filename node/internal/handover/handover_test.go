//go:build linux

package handover

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// machine is what its processes share: a socket path, a port and a data directory.
type machine struct {
	t         *testing.T
	socket    string
	address   atomic.Pointer[string]
	directory sync.Mutex
	closes    atomic.Int32
	blob      []byte
	client    *http.Client
	// stalled hears of each request that the process "stalling" leaves half done.
	stalled chan struct{}
}

func newMachine(t *testing.T) *machine {
	dir, err := os.MkdirTemp("", "handover") // t.TempDir can be too long for a socket
	require.NoError(t, err)
	m := &machine{t: t, socket: filepath.Join(dir, "s"), blob: make([]byte, 1<<20), stalled: make(chan struct{}, 10)}
	m.client = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 10}, Timeout: time.Minute}
	_, _ = rand.NewChaCha8([32]byte{}).Read(m.blob)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return m
}

type service struct {
	*machine
	name string
}

func (s service) Release() { s.directory.Unlock() }

func (s service) Close() {
	s.closes.Add(1)
	s.Release()
}

func (s service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	stall := func() {
		s.stalled <- struct{}{}
		<-r.Context().Done()
	}
	switch {
	case r.URL.Path == "/name":
		body, _ := io.ReadAll(r.Body)
		_, _ = io.WriteString(w, s.name+string(body))
	case s.name == "stalling" && r.URL.Path == "/early":
		stall()
		http.Error(w, "shutting down", http.StatusBadGateway)
	default:
		var content io.ReadSeeker = bytes.NewReader(s.blob)
		if s.name == "stalling" {
			content = cutShort{bytes.NewReader(s.blob), stall}
		}
		w.Header().Set("Docker-Content-Digest", "sha256:x")
		w.Header().Set("Content-Type", "application/octet-stream")
		http.ServeContent(w, r, "", time.Time{}, content)
	}
}

// cutShort stalls half way, and then aborts the response.
type cutShort struct {
	blob  *bytes.Reader
	stall func()
}

func (c cutShort) Seek(offset int64, whence int) (int64, error) { return c.blob.Seek(offset, whence) }

func (c cutShort) Read(p []byte) (int, error) {
	if int64(c.blob.Len()) < c.blob.Size()/2 {
		c.stall()
		panic(http.ErrAbortHandler)
	}
	return c.blob.Read(p)
}

// start returns when the process serves or has failed. A process named "broken" cannot open the directory.
func (m *machine) start(name string) (stop func(), err error) {
	ctx, cancel := context.WithCancel(context.Background())
	serving, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		ended <- Run(ctx, Config[service]{
			Socket: m.socket, Serving: func() { close(serving) }, Log: slog.New(slog.DiscardHandler),
			Open: func(context.Context) (service, error) {
				if name == "broken" || !m.directory.TryLock() {
					return service{}, errors.New("cannot open")
				}
				return service{m, name}, nil
			},
			Ports: []Port[service]{{
				Key: "port", Server: &http.Server{}, Handler: func(s service) http.Handler { return s },
				Listen: func() ([]net.Listener, error) {
					listener, err := net.Listen("tcp", "127.0.0.1:0")
					if err == nil && !m.address.CompareAndSwap(nil, new(listener.Addr().String())) {
						listener.Close()
						err = errors.New("the port is taken")
					}
					return []net.Listener{listener}, err
				},
			}},
		})
	}()
	select {
	case err := <-ended:
		cancel()
		return nil, err
	case <-serving:
	}
	stop = sync.OnceFunc(func() {
		m.client.CloseIdleConnections()
		cancel()
		assert.NoError(m.t, <-ended)
	})
	m.t.Cleanup(stop)
	return stop, nil
}

func (m *machine) mustStart(name string) (stop func()) {
	stop, err := m.start(name)
	require.NoError(m.t, err)
	return stop
}

func (m *machine) ask(method, path, byteRange, body string) string {
	request, _ := http.NewRequest(method, "http://"+*m.address.Load()+path, strings.NewReader(body))
	if byteRange != "" {
		request.Header.Set("Range", "bytes="+byteRange)
	}
	response, err := m.client.Do(request)
	if !assert.NoError(m.t, err) {
		return ""
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	assert.NoError(m.t, err)
	assert.Less(m.t, response.StatusCode, 300)
	return string(text)
}

func (m *machine) name() string { return m.ask(http.MethodGet, "/name", "", "") }

func TestResponsesUnderWayAreFinishedByTheSuccessor(t *testing.T) {
	m := newMachine(t)
	m.mustStart("stalling")
	var pulls sync.WaitGroup
	for _, pull := range []struct {
		path, byteRange string
		want            []byte
	}{{"/blob", "", m.blob}, {"/blob", "1000-999999", m.blob[1000:1000000]}, {"/early", "", m.blob}} {
		pulls.Go(func() {
			assert.True(t, string(pull.want) == m.ask(http.MethodGet, pull.path, pull.byteRange, ""), pull.path)
		})
		<-m.stalled
	}
	assert.Equal(t, "stalling", m.name())
	m.mustStart("new")
	assert.Equal(t, "new, with a body", m.ask(http.MethodPost, "/name", "", ", with a body"), "on the connection that was idle")
	pulls.Wait()
}

func TestNoRequestFailsThroughUpgradesCrashesAndRollbacks(t *testing.T) {
	m := newMachine(t)
	stopFirst := m.mustStart("first")
	busy, idle := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for busy.Err() == nil && assert.True(t, string(m.blob) == m.ask(http.MethodGet, "/blob", "", "")) {
			}
		})
	}
	for range 5 {
		_, err := m.start("broken")
		require.Error(t, err)
		assert.Equal(t, "first", m.name())
	}
	stopSecond := m.mustStart("second")
	assert.Equal(t, "second", m.name())
	stopThird := m.mustStart("third")
	assert.Equal(t, "third", m.name())
	stopThird()
	assert.Equal(t, "second", m.name())
	stopSecond()
	assert.Equal(t, "first", m.name())
	stopLast := m.mustStart("last")
	stopFirst()
	assert.Equal(t, "last", m.name())
	idle()
	callers.Wait()
	assert.Zero(t, m.closes.Load(), "a process left the mesh while another carried on")
	stopLast()
}

func TestALoneProcessIgnoresAStaleSocketAndLeavesForGood(t *testing.T) {
	m := newMachine(t)
	stale, err := net.ListenUnix(network, &net.UnixAddr{Net: network, Name: m.socket})
	require.NoError(t, err)
	stale.SetUnlinkOnClose(false)
	require.NoError(t, stale.Close())
	stop := m.mustStart("only")

	stranger, err := net.Dial(network, m.socket)
	require.NoError(t, err)
	defer stranger.Close()
	_, err = stranger.Write([]byte("nonsense"))
	require.NoError(t, err)
	_, err = stranger.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	assert.Equal(t, "only", m.name())

	stop()
	assert.EqualValues(t, 1, m.closes.Load())
	assert.NoFileExists(t, m.socket)
}
