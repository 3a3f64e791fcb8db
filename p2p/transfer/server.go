package transfer

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	maxUploads = 256
	// Beyond maxConnections, children wait in the kernel's backlog. That is brief, because beyond
	// maxKept a connection is closed after its response, and the uploads are fewer than that.
	maxConnections = 1024
	maxKept        = 384
	// writeTimeout disconnects a child that reads nothing for this long.
	writeTimeout   = time.Minute
	headerTimeout  = 10 * time.Second
	idleTimeout    = 30 * time.Second
	maxHeaderBytes = 8 << 10
)

type connKey struct{}

// Server sends this peer's blobs to others.
type Server struct {
	mesh    *mesh.Mesh
	content Content
	http    *http.Server
	uploads chan struct{}
	// connections counts those that are open.
	connections atomic.Int32
	buffers     sync.Pool
	serving     sync.WaitGroup
	// abort ends the contexts of all requests.
	abort   context.CancelFunc
	closing sync.Once
}

// Serve serves content on the mesh's blob port until Close.
func Serve(m *mesh.Mesh, content Content, log *slog.Logger) *Server {
	s := &Server{
		mesh: m, content: content, uploads: make(chan struct{}, maxUploads),
		buffers: sync.Pool{New: func() any { return bufio.NewWriterSize(nil, gatherSize) }},
	}
	base, abort := context.WithCancel(context.Background())
	s.abort = abort
	routes := http.NewServeMux()
	routes.HandleFunc("GET "+blobPath, s.upload)
	s.http = &http.Server{
		Handler: routes, ReadHeaderTimeout: headerTimeout, IdleTimeout: 2 * idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog:    slog.NewLogLogger(log.Handler(), slog.LevelDebug),
		BaseContext: func(net.Listener) context.Context { return base },
		ConnState:   s.countConnection,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			if secured, ok := conn.(*tls.Conn); ok {
				conn = secured.NetConn()
			}
			return context.WithValue(ctx, connKey{}, conn)
		},
	}
	listener := tls.NewListener(gatheringListener{netutil.LimitListener(m.BlobListener(), maxConnections)}, m.TLS(nil))
	s.serving.Go(func() {
		if err := s.http.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("stopped serving blobs to peers", "error", err)
		}
	})
	return s
}

func (s *Server) countConnection(_ net.Conn, state http.ConnState) {
	switch state {
	case http.StateNew:
		s.connections.Add(1)
	case http.StateClosed:
		s.connections.Add(-1)
	default:
	}
}

// Close aborts the transfers in progress. Their children continue from other parents.
func (s *Server) Close() {
	s.closing.Do(func() {
		s.abort()
		_ = s.http.Close()
		s.serving.Wait()
		for range cap(s.uploads) { // waits for the handlers
			s.uploads <- struct{}{}
		}
	})
}

func (s *Server) upload(w http.ResponseWriter, r *http.Request) {
	// The handshake may have been verified with a secret that has been retired since.
	if _, err := s.mesh.Admit(*r.TLS); err != nil {
		panic(http.ErrAbortHandler)
	}
	if s.connections.Load() > maxKept {
		w.Header().Set("Connection", "close")
	}
	select {
	case s.uploads <- struct{}{}:
		defer func() { <-s.uploads }()
	default:
		http.Error(w, fmt.Sprintf("it is at its limit of %d uploads", maxUploads), http.StatusServiceUnavailable)
		return
	}
	request, err := parseRequest(r.URL.RawQuery, r.Header.Get("Range"))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	source, err := s.content.Source(r.Context(), request)
	if err != nil {
		status := http.StatusNotFound
		if errors.Is(err, ErrOutOfTurn) {
			status = http.StatusConflict
		}
		http.Error(w, err.Error(), status)
		return
	}
	defer source.Close()
	about := source.About()
	if request.Offset > about.Size {
		http.Error(w, "its blob is shorter than the offset", http.StatusRequestedRangeNotSatisfiable)
		return
	}
	end := request.endIn(about.Size)
	header := w.Header()
	header.Set("Content-Type", "application/octet-stream")
	header.Set("Content-Length", strconv.FormatInt(end-request.Offset, 10))
	header.Set(sizeHeader, strconv.FormatInt(about.Size, 10))
	header.Set(labelHeader, url.QueryEscape(about.Label))
	header.Set(completeHeader, strconv.FormatBool(about.Complete))
	if request.Offset < end {
		header.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", request.Offset, end-1, about.Size))
		w.WriteHeader(http.StatusPartialContent)
	}
	if err := s.send(w, r, source, request.Offset, end); err != nil {
		panic(http.ErrAbortHandler) // the headers have been sent, so only a closed connection can tell the child
	}
}

func (s *Server) send(w http.ResponseWriter, r *http.Request, source Source, offset, end int64) error {
	control := http.NewResponseController(w)
	conn, _ := r.Context().Value(connKey{}).(*gatheredWrites)
	// Closing TLS instead would wait five seconds for a child that is not reading.
	stop := context.AfterFunc(r.Context(), func() { _ = conn.Close() })
	defer stop()
	if err := errors.Join(control.SetWriteDeadline(time.Now().Add(writeTimeout)), control.Flush()); err != nil {
		return err
	}
	for offset < end {
		data, err := source.Next(r.Context(), offset)
		if err != nil {
			return err
		}
		data = data[:min(int64(len(data)), end-offset)]
		buffer, _ := s.buffers.Get().(*bufio.Writer)
		err = conn.gather(buffer, func() error {
			if err := control.SetWriteDeadline(time.Now().Add(writeTimeout)); err != nil {
				return err
			}
			if _, err := w.Write(data); err != nil {
				return err
			}
			return control.Flush()
		})
		s.buffers.Put(buffer)
		if err != nil {
			return err
		}
		offset += int64(len(data))
	}
	return nil
}
