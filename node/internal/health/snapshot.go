package health

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/statusport"
)

const snapshotTimeout = time.Minute

// A snapshot is reused for longer the more it costs, so that open pages put about the same load on a mesh of any size.
func activityTTL(peers int) time.Duration {
	return time.Second + time.Duration(peers)*20*time.Millisecond
}

func imagesTTL(peers, images int) time.Duration {
	return 2*time.Second + time.Duration(peers)*40*time.Millisecond + time.Duration(images)*time.Millisecond
}

// snapshot caches a reply that takes a call to every peer, so that all its readers share it. It is taken only when somebody asks.
type snapshot[Reply any] struct {
	take   func(context.Context) (_ Reply, ttl time.Duration, _ error)
	encode func(io.Writer, Reply) error
	// begun counts the calls of take.
	begun atomic.Uint64
	// lock is held while current is read or replaced.
	lock    chan struct{}
	current encodedReply
}

type encodedReply struct {
	gzipped        []byte
	etag           string
	taken, expires time.Time
	// number is the value of begun for this reply.
	number uint64
}

func newSnapshot[Reply any](
	take func(context.Context) (Reply, time.Duration, error), encode func(io.Writer, Reply) error,
) *snapshot[Reply] {
	return &snapshot[Reply]{take: take, encode: encode, lock: make(chan struct{}, 1)}
}

func encodeJSON[Reply any](w io.Writer, reply Reply) error { return json.NewEncoder(w).Encode(reply) }

// get returns the current reply if that is usable, and otherwise takes another.
func (s *snapshot[Reply]) get(ctx context.Context, usable func(encodedReply) bool) (encodedReply, error) {
	select {
	case s.lock <- struct{}{}:
		defer func() { <-s.lock }()
	case <-ctx.Done():
		return encodedReply{}, context.Cause(ctx)
	}
	if usable(s.current) {
		return s.current, nil
	}
	// The poll goes on if this reader leaves. Otherwise reloading a page would start it again and again.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), snapshotTimeout)
	defer cancel()
	taken := time.Now()
	number := s.begun.Add(1)
	reply, ttl, err := s.take(ctx)
	if err != nil {
		return encodedReply{}, err
	}
	var buffer bytes.Buffer
	compressor, _ := gzip.NewWriterLevel(&buffer, gzip.BestSpeed) // the level is valid
	if err := s.encode(compressor, reply); err != nil {
		return encodedReply{}, err
	}
	_ = compressor.Close() // a buffer takes everything
	sum := sha256.Sum256(buffer.Bytes())
	s.current = encodedReply{
		gzipped: buffer.Bytes(), etag: fmt.Sprintf(`W/"%x"`, sum[:12]), taken: taken, expires: time.Now().Add(ttl), number: number,
	}
	return s.current, nil
}

// ServeHTTP answers with a reply that has not expired.
func (s *snapshot[Reply]) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.serve(w, r, func(reply encodedReply) bool { return time.Now().Before(reply.expires) })
}

// serveFresh answers with a reply that was begun after the request arrived. All the requests that arrive during one poll share the next.
func (s *snapshot[Reply]) serveFresh(w http.ResponseWriter, r *http.Request) {
	before := s.begun.Load()
	s.serve(w, r, func(reply encodedReply) bool { return reply.number > before })
}

func (s *snapshot[Reply]) serve(w http.ResponseWriter, r *http.Request, usable func(encodedReply) bool) {
	reply, err := s.get(r.Context(), usable)
	if err != nil {
		statusport.WriteError(w, err)
		return
	}
	header := w.Header()
	statusport.SetJSONHeaders(header)
	header.Set("Cache-Control", "no-store")
	header.Set("ETag", reply.etag)
	header.Set("Age", strconv.Itoa(int(time.Since(reply.taken).Seconds())))
	switch {
	case r.Header.Get("If-None-Match") == reply.etag:
		w.WriteHeader(http.StatusNotModified)
	case strings.Contains(r.Header.Get("Accept-Encoding"), "gzip"):
		header.Set("Content-Encoding", "gzip")
		_, _ = w.Write(reply.gzipped) // the caller notices a failure
	default:
		plain, _ := gzip.NewReader(bytes.NewReader(reply.gzipped)) // get compressed it
		_, _ = io.Copy(w, plain)
	}
}
