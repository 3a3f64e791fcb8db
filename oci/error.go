package oci

import (
	"errors"
	"fmt"
	"time"
)

// Error is an error response of the distribution API, either received from a
// registry or to be sent to a runtime.
type Error struct {
	Status     int    // HTTP status
	Code       string // such as MANIFEST_UNKNOWN
	Message    string // names the source, the cause and the cure
	RetryAfter time.Duration
}

// Errorf returns an Error with a formatted message.
func Errorf(status int, code, format string, args ...any) *Error {
	return &Error{Status: status, Code: code, Message: fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return e.Message }

// StatusOf returns the HTTP status of the Error in err's chain. It returns 0 if
// there is none, which means that the server did not respond.
func StatusOf(err error) int {
	if response, ok := errors.AsType[*Error](err); ok {
		return response.Status
	}
	return 0
}
