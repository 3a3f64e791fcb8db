package status

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/archive"
	"github.com/kuik-mesh/kuik-mesh/node/internal/seal"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// stallTimeout ends an export or an import whose other side has stopped.
const stallTimeout = time.Minute

// patient moves a connection's deadline on as long as there is progress.
type patient struct {
	io.Reader
	io.Writer
	control *http.ResponseController
}

func (p patient) Read(b []byte) (int, error) {
	_ = p.control.SetReadDeadline(time.Now().Add(stallTimeout)) // every real connection takes one
	return p.Reader.Read(b)
}

func (p patient) Write(b []byte) (int, error) {
	_ = p.control.SetWriteDeadline(time.Now().Add(stallTimeout))
	return p.Writer.Write(b)
}

func (s *Server) archiver() archive.Archiver {
	return archive.Archiver{Inventory: s.Inventory, Fetcher: s.Fetcher}
}

func (s *Server) export(w http.ResponseWriter, r *http.Request) {
	selection, err := s.selectExport(w, r)
	if err != nil {
		respond(w, struct{}{}, err)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	sealed := seal.NewWriter(patient{Writer: w, control: http.NewResponseController(w)}, s.Inventory.Mesh.Ring(), r.URL.Path, r.Header.Get(seal.NonceHeader))
	out := bufio.NewWriterSize(sealed, 64<<10)
	// Without its closing piece, the caller knows the archive to be cut short.
	if err := selection.Export(r.Context(), out); err != nil {
		s.Log.Warn("an export failed", "error", err)
	} else if out.Flush() == nil {
		_ = sealed.Close()
	}
}

func (s *Server) selectExport(w http.ResponseWriter, r *http.Request) (*archive.Selection, error) {
	body, err := s.unseal(w, r, r.URL.Path)
	if err != nil {
		return nil, err
	}
	var request api.ExportRequest
	if json.Unmarshal(body, &request) != nil || len(request.Images) == 0 {
		return nil, refuse(http.StatusBadRequest, "the request names no image")
	}
	names := make([]ref.Image, len(request.Images))
	for i, text := range request.Images {
		if names[i], err = parseImage(text); err != nil {
			return nil, err
		}
	}
	selection, err := s.archiver().Select(r.Context(), names)
	if err != nil {
		return nil, refuse(http.StatusNotFound, "%v", err)
	}
	return selection, nil
}

func (s *Server) importArchive(w http.ResponseWriter, r *http.Request) {
	var result api.ImportResult
	nonce, err := s.spendNonce(r)
	if err != nil {
		respond(w, result, err)
		return
	}
	body := patient{Reader: r.Body, control: http.NewResponseController(w)}
	images, err := s.archiver().Import(r.Context(), seal.NewReader(body, s.Inventory.Mesh.Ring(), r.URL.Path, nonce))
	if errors.Is(err, seal.ErrOtherSecret) {
		err = refuse(http.StatusForbidden, "%v; use the peer's own secret file", err)
	} else if err != nil {
		err = refuse(http.StatusUnprocessableEntity, "nothing was imported: %v", err)
	}
	for _, image := range images {
		result.Images = append(result.Images, image.Name.String())
		if !s.archiver().CanComplete(image) {
			result.Incomplete = append(result.Incomplete, image.Name.String())
		}
	}
	respond(w, result, err)
}
