package endpoint

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

// headerTimeout is how long the response's headers are held back while the blob is opened. Until then a failure can be
// reported with an error status. Much later, runtimes would time out waiting for the headers.
const headerTimeout = 5 * time.Second

func (h *handler) serveBlob(w http.ResponseWriter, r *http.Request, req request, caller Caller) error {
	blob, err := h.backend.Blob(r.Context(), caller, req.image.Repository, req.image.Digest)
	if err != nil {
		return err
	}
	size := blob.Size()
	if size < 0 {
		return fmt.Errorf("%s does not tell the size of %s", req.image.Repository.Registry, req.image.Digest)
	}
	status := http.StatusOK
	offset, length := int64(0), size
	// Some clients send "bytes=0-" for everything, the empty blob included.
	if req.byteRange != nil && (size > 0 || req.byteRange.first > 0) {
		var overlaps bool
		offset, length, overlaps = req.byteRange.within(size)
		if !overlaps {
			w.Header().Set("Content-Range", fmt.Sprintf("bytes */%d", size))
			return oci.Errorf(http.StatusRequestedRangeNotSatisfiable, "RANGE_INVALID", "the range lies outside the blob's %d bytes", size)
		}
		status = http.StatusPartialContent
	}
	out := newFlushWriter(w)
	headersSent := false
	sendStatus := func() {
		if headersSent {
			return
		}
		headersSent = true
		setDigestHeaders(w, req.image.Digest)
		w.Header().Set("Accept-Ranges", "bytes")
		if status == http.StatusPartialContent {
			w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", offset, offset+length-1, size))
		}
		sendHeaders(w, status, "application/octet-stream", length)
		_, _ = out.Write(nil) // flushes; a dead connection fails the next write too
	}
	if r.Method == http.MethodHead {
		sendStatus()
		return nil
	}

	var sent int64
	var sink io.Writer = out
	ctx := r.Context()
	onSlow := sendStatus
	if caller.Patience > 0 {
		// Only an error status makes a runtime try its next source, so a mirror sends no status before it has bytes.
		watched, watchdog, stop := watch(ctx, caller.Patience)
		defer stop()
		ctx = watched
		onSlow = func() {}
		sink = watchedWriter{out, watchdog}
	}
	content, err := openBlob(ctx, blob, offset, length, onSlow)
	if err != nil && !headersSent {
		return err
	}
	if err == nil {
		defer content.Close()
		sendStatus()
		sent, err = io.Copy(sink, content)
		if err == nil && sent < length {
			err = io.ErrUnexpectedEOF
		}
	}
	// Returning before Content-Length is reached makes net/http close the connection normally. Runtimes resume after
	// that, but not after a reset.
	if err != nil && r.Context().Err() == nil {
		h.logRequest(r, slog.LevelWarn, "response cut short",
			slog.Int64("sent", sent), slog.Int64("length", length), slog.String("reason", err.Error()))
	}
	return nil
}

// openBlob opens the blob, and calls onSlow if that takes longer than headerTimeout. When it returns, onSlow has
// finished or will never run.
func openBlob(ctx context.Context, blob Blob, offset, length int64, onSlow func()) (io.ReadCloser, error) {
	finished := make(chan struct{})
	timer := time.AfterFunc(headerTimeout, func() {
		defer close(finished)
		onSlow()
	})
	defer func() {
		if !timer.Stop() {
			<-finished
		}
	}()
	return blob.Open(ctx, offset, length)
}

// flushWriter flushes each write, and extends the write deadline before it.
type flushWriter struct {
	w       http.ResponseWriter
	control *http.ResponseController
}

func newFlushWriter(w http.ResponseWriter) flushWriter {
	return flushWriter{w: w, control: http.NewResponseController(w)}
}

func (f flushWriter) Write(p []byte) (int, error) {
	// Both controls fail only on a wrapped writer that lacks them, which still
	// works, or on a dead connection, which Write reports.
	_ = f.control.SetWriteDeadline(time.Now().Add(writeTimeout))
	n, err := f.w.Write(p)
	_ = f.control.Flush()
	return n, err
}
