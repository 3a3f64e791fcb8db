package api

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"sync"

	"github.com/kuik-mesh/kuik-mesh/node/internal/requestauth"
	"github.com/kuik-mesh/kuik-mesh/oci/layout"
)

// ExportRequest names the images to put in an archive.
type ExportRequest struct {
	Images []string `json:"images"`
}

// ImportResult names what was imported, each with its digest.
type ImportResult struct {
	Images []string `json:"images"`
	// Incomplete are those of Images that will list no holders until their registry supplies a platform that the
	// archive lacks. Their other platforms are still served and replicated.
	Incomplete []string `json:"incomplete,omitempty"`
}

// Export writes an OCI layout archive of images that the mesh has. It takes as long as ctx allows.
func (c *Client) Export(ctx context.Context, request ExportRequest, to io.Writer) error {
	archive, err := openStream(ctx, c, "/v1/export", request)
	if err != nil {
		return err
	}
	defer archive.Close()
	if _, err := io.Copy(to, archive); err != nil {
		return fmt.Errorf("the export from %s broke off (%w); that peer's log may say why", c.addr, err)
	}
	return nil
}

// Import brings an archive's images into the mesh, readable by every caller. It returns when one
// peer has them, and takes as long as ctx allows.
func (c *Client) Import(ctx context.Context, archive *layout.Archive) (ImportResult, error) {
	const path = "/v1/import"
	nonce, err := c.nonce(ctx)
	if err != nil {
		return ImportResult{}, err
	}
	body, pipe := io.Pipe()
	var writing sync.WaitGroup
	defer writing.Wait()
	defer body.Close()
	writing.Go(func() {
		encrypted := requestauth.NewWriter(pipe, c.ring, path, nonce)
		err := archive.Rewrite(encrypted)
		if err == nil {
			err = encrypted.Close()
		}
		pipe.CloseWithError(err)
	})
	return receive[ImportResult](ctx, c, http.MethodPost, path, nonce, body)
}
