package endpoint

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

// contentTimeoutFactor gives content more time than a registry's first response, because a layer may wait in the
// download queue or change parents.
const contentTimeoutFactor = 3

// watchdog ends a request that makes no progress, for a runtime that has other sources. The runtime would otherwise wait
// minutes for its mirror, and then fail the pull.
type watchdog struct {
	timer *time.Timer
	limit time.Duration
}

// watch returns a context that is cancelled when the watchdog fires.
func watch(ctx context.Context, timeout time.Duration) (_ context.Context, _ *watchdog, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	w := &watchdog{limit: contentTimeoutFactor * timeout}
	w.timer = time.AfterFunc(w.limit, func() { cancel(fmt.Errorf("no source has sent anything for %s", w.limit)) })
	return ctx, w, func() {
		w.timer.Stop()
		cancel(nil)
	}
}

// watchedWriter resets the watchdog at each write, and pauses it while the runtime is reading.
type watchedWriter struct {
	out      io.Writer
	watchdog *watchdog
}

func (w watchedWriter) Write(p []byte) (int, error) {
	w.watchdog.timer.Stop()
	defer w.watchdog.timer.Reset(w.watchdog.limit)
	return w.out.Write(p)
}

// mirrorError replaces with 503 the statuses that a runtime would retry before it tries its next source.
func mirrorError(err error) error {
	if status := oci.StatusOf(err); status == http.StatusTooManyRequests || status == http.StatusRequestTimeout {
		return oci.Errorf(http.StatusServiceUnavailable, "UNAVAILABLE", "%v", err)
	}
	return err
}
