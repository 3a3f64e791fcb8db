package admin

import (
	"bufio"
	"errors"
	"net/http"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/requestauth"
	"github.com/kuik-mesh/kuik-mesh/node/internal/statusport"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

func (r *Routes) exportArchive(x *statusport.Exchange) error {
	request, err := statusport.Decode[api.ExportRequest](x)
	if err != nil {
		return err
	}
	if len(request.Images) == 0 {
		return statusport.Errorf(http.StatusBadRequest, "the request names no image")
	}
	names := make([]ref.Image, len(request.Images))
	for i, text := range request.Images {
		names[i], err = statusport.ParseImage(text)
		if err != nil {
			return err
		}
	}
	selection, err := r.Archiver.Select(x.Context(), names)
	if err != nil {
		return statusport.Errorf(http.StatusNotFound, "%v", err)
	}
	stream := x.ResponseStream("/v1/export")
	buffered := bufio.NewWriterSize(stream, 64<<10)
	if err := r.Archiver.Export(x.Context(), selection, buffered); err != nil {
		r.Log.Warn("an export failed", "error", err)
	} else if buffered.Flush() == nil {
		_ = stream.Close() // the caller notices a failure
	}
	return nil
}

func (r *Routes) importArchive(x *statusport.Exchange) error {
	images, err := r.Archiver.Import(x.Context(), x.RequestStream())
	if errors.Is(err, requestauth.ErrOtherSecret) {
		return statusport.Errorf(http.StatusForbidden, "%v; use the peer's own secret file", err)
	}
	if err != nil {
		return statusport.Errorf(http.StatusUnprocessableEntity, "nothing was imported: %v", err)
	}
	var result api.ImportResult
	for _, image := range images {
		result.Images = append(result.Images, image.Name.String())
		if !r.Archiver.CanComplete(image) {
			result.Incomplete = append(result.Incomplete, image.Name.String())
		}
	}
	statusport.Respond(x.Response(), result, nil)
	return nil
}
