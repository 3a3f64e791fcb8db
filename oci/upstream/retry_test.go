package upstream

import (
	"context"
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

func TestWhenRetriesEnd(t *testing.T) {
	const interruptAfter = 2*retryPause + retryPause/2
	for name, tc := range map[string]struct {
		retry     time.Duration
		interrupt func(*RefusalWatch, context.CancelFunc)
		want      time.Duration
	}{
		"no retry is configured": {retry: 0, want: 0},
		"the time is used up":    {retry: 4*retryPause + retryPause/2, want: 4 * retryPause},
		"the caller cancels": {
			retry: time.Hour, want: interruptAfter, interrupt: func(_ *RefusalWatch, cancel context.CancelFunc) { cancel() },
		},
		"the caller accepts the refusal": {
			retry: time.Hour, want: interruptAfter, interrupt: func(watch *RefusalWatch, _ context.CancelFunc) { watch.Settle() },
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				hosts := []Host{{URL: at("https", "mirror.example")}, {URL: at("https", "server.example")}}
				client := newClient(t, Config{Retry: tc.retry, Hosts: func(string) []Host { return hosts }})
				watch := NewRefusalWatch()
				ctx, cancel := context.WithCancel(watch.Attach(t.Context()))
				defer cancel()
				if tc.interrupt != nil {
					time.AfterFunc(interruptAfter, func() { tc.interrupt(watch, cancel) })
				}
				mirrorDeniesAndServerIsDown := func(_ context.Context, rc repoClient) (int, error) {
					if rc.mirror != nil {
						return 0, oci.Errorf(http.StatusForbidden, "DENIED", "denied")
					}
					return 0, io.ErrUnexpectedEOF
				}

				start := time.Now()
				op := operation{repo: repoAt("registry.example"), credential: bob}
				_, err := tryHostsWithRetry(ctx, client, op, mirrorDeniesAndServerIsDown)
				assert.Equal(t, http.StatusForbidden, oci.StatusOf(err))
				assert.Equal(t, tc.want, time.Since(start))
			})
		})
	}
}
