package endpoint

import (
	"fmt"
	"net/http"
	"strings"
	"time"
)

const (
	maxReasonLength = 500
	// statusLineTimeout is for a few hundred bytes to a client on loopback.
	statusLineTimeout = 5 * time.Second
)

// sendReasonInStatusLine answers a HEAD with the reason for its failure after the status, and closes the connection. Runtimes
// ask with HEAD, whose response has no body, and quote the status line in the kubelet's Event. net/http cannot change that line.
// It reports false if it has sent nothing, as with HTTP/2.
func sendReasonInStatusLine(w http.ResponseWriter, status int, reason string) (sent bool) {
	conn, out, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return false
	}
	defer conn.Close()
	printable := strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return ' '
		}
		return r
	}, reason)
	response := http.Response{
		StatusCode: status, Status: fmt.Sprintf("%s: %.*s", http.StatusText(status), maxReasonLength, printable),
		ProtoMajor: 1, ProtoMinor: 1, Header: w.Header(), Close: true, Request: &http.Request{Method: http.MethodHead},
	}
	// These fail only if the client has disconnected.
	_ = conn.SetWriteDeadline(time.Now().Add(statusLineTimeout))
	_ = response.Write(out)
	_ = out.Flush()
	return true
}
