package status

import (
	"context"
	"net/http"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// diagnose needs the secret, as it has the peer send requests with its own logins.
func (s *Server) diagnose(ctx context.Context, request api.FetchRequest) (_ api.Diagnosis, err error) {
	var image ref.Image
	if strings.TrimSpace(request.Image) != "" {
		if image, err = parseImage(request.Image); err != nil {
			return api.Diagnosis{}, err
		}
	}
	return s.Doctor.Examine(ctx, image, oci.Credential{Username: request.Username, Password: request.Password}), nil
}

func (s *Server) progress(w http.ResponseWriter, r *http.Request) {
	var progress api.Progress
	name, err := parseImage(r.URL.Query().Get("image"))
	if refusal := s.mayRead(r); refusal != nil {
		err = refusal
	}
	if err != nil {
		respond(w, progress, err)
		return
	}
	inv, repo := s.Inventory, name.Repository
	if name.Digest == "" {
		name.Digest = inv.Ledger.Tag(repo.String(), name.Reference()).Head().Digest
	}
	if image := inv.Ledger.Image(repo.String(), name.Digest); image != nil {
		for _, item := range inv.Contents(image).Items() {
			progress.Size += item.Size
			progress.Bytes += s.Fetcher.Received(repo, item)
		}
	}
	respond(w, progress, nil)
}
