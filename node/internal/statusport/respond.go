package statusport

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Errorf returns an error that is answered with an HTTP status.
func Errorf(status int, format string, args ...any) error {
	return &api.Error{Status: status, Message: fmt.Sprintf(format, args...)}
}

// Respond writes the error if there is one, and otherwise the reply.
func Respond[Reply any](w http.ResponseWriter, reply Reply, err error) {
	if err != nil {
		WriteError(w, err)
		return
	}
	SetJSONHeaders(w.Header())
	_ = json.NewEncoder(w).Encode(reply) // the caller notices a failure
}

// SetJSONHeaders marks a response as JSON.
func SetJSONHeaders(header http.Header) {
	header.Set("Content-Type", "application/json")
	header.Set("X-Content-Type-Options", "nosniff")
}

// WriteError answers with the status of an *api.Error, and for any other error with 502.
func WriteError(w http.ResponseWriter, err error) {
	reply, known := errors.AsType[*api.Error](err)
	if !known {
		reply = &api.Error{Status: http.StatusBadGateway, Message: err.Error()}
		// Of a registry's statuses only 404 is passed on. Its 401, for one, would read as being about this port.
		if oci.StatusOf(err) == http.StatusNotFound {
			reply.Status = http.StatusNotFound
		}
	}
	SetJSONHeaders(w.Header())
	if reply.Status == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	w.WriteHeader(reply.Status)
	_ = json.NewEncoder(w).Encode(reply) // the caller notices a failure
}

// ParseImage reads an image name from a request. A name with neither tag nor digest gets the tag that it implies.
func ParseImage(text string) (ref.Image, error) {
	image, err := ref.Parse(strings.TrimSpace(text))
	if err != nil {
		return image, Errorf(http.StatusBadRequest, "%v", err)
	}
	if image.Digest == "" {
		image.Tag = image.Reference()
	}
	return image, nil
}
