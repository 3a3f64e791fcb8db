package endpoint

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

type errorBody struct {
	Errors []errorEntry `json:"errors"`
}

type errorEntry struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// errChallenge is the 401 that begins every pull. It is not logged.
var errChallenge = oci.Errorf(http.StatusUnauthorized, "UNAUTHORIZED",
	"ask the realm for a token; no credential is needed for public images")

// writeError sends an error response. It also logs it, because the response to HEAD has no body.
func (h *handler) writeError(w http.ResponseWriter, r *http.Request, err error) {
	response := asResponse(err)
	if !errors.Is(err, errChallenge) && r.Context().Err() == nil {
		level := slog.LevelWarn
		if response.Status == http.StatusNotFound {
			level = slog.LevelInfo // clients probe for signatures that mostly do not exist
		}
		h.logRequest(r, level, "request refused", slog.Int("status", response.Status), slog.String("reason", response.Message))
	}
	if response.RetryAfter > 0 {
		w.Header().Set("Retry-After", strconv.FormatInt(int64((response.RetryAfter-1)/time.Second)+1, 10))
	}
	// The other statuses say enough by themselves. A request that has been cancelled may yet be handed to a successor.
	needsReason := r.Method == http.MethodHead && response.Status >= http.StatusInternalServerError && r.Context().Err() == nil
	if needsReason && sendReasonInStatusLine(w, response.Status, response.Message) {
		return
	}
	sendJSON(w, response.Status, "application/json", errorBody{[]errorEntry{{Code: response.Code, Message: response.Message}}})
}

func asResponse(err error) oci.Error {
	response := oci.Error{Status: http.StatusBadGateway, Code: "UNAVAILABLE", Message: err.Error()}
	if known, ok := errors.AsType[*oci.Error](err); ok && known.Status >= 400 && known.Status <= 599 {
		response.Status = known.Status
		response.Code = cmp.Or(known.Code, "UNKNOWN")
		response.RetryAfter = known.RetryAfter
	} else if errors.Is(err, context.Canceled) {
		response.Status = http.StatusServiceUnavailable
	}
	return response
}

func (h *handler) logRequest(r *http.Request, level slog.Level, message string, details ...slog.Attr) {
	attrs := []slog.Attr{slog.String("method", fmt.Sprintf("%.20s", r.Method)), slog.String("path", fmt.Sprintf("%.700s", r.URL.Path))}
	if ns := r.URL.Query().Get("ns"); ns != "" {
		attrs = append(attrs, slog.String("ns", fmt.Sprintf("%.255s", ns)))
	}
	h.log.LogAttrs(r.Context(), level, message, append(attrs, details...)...)
}

func sendJSON[T errorBody | tokenBody | tagList | referrerIndex](w http.ResponseWriter, status int, mediaType string, value T) {
	var body bytes.Buffer
	encoder := json.NewEncoder(&body)
	encoder.SetEscapeHTML(false) // escaping could grow a page of referrers past its limit
	_ = encoder.Encode(value)    // these types hold nothing that can fail
	send(w, status, mediaType, body.Bytes())
}
