package registries

import (
	"context"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

type repoBlob struct {
	repo   ref.Repository
	digest digest.Digest
}

// OpenRange reads a range of a blob, or a manifest from its start. A failure of an extra range is not held against the
// registry or the credential. Success is no proof that the credential is still valid; Confirm is.
func (c *Client) OpenRange(ctx context.Context, r Request, item record.Item, part upstream.Range) (*upstream.Body, Result) {
	if item.IsManifest() {
		return Do(ctx, c, r, func(as oci.Credential) (*upstream.Body, error) {
			return c.upstream.OpenManifest(ctx, r.Repo, as, item.Digest)
		})
	}
	blob := repoBlob{r.Repo, item.Digest}
	if part.Start > 0 || part.Extra {
		r.Credentials = c.acceptedFirst(blob, r.Credentials, part.Extra)
	}
	r.Optional = r.Optional || part.Extra
	open := func(as oci.Credential) (*upstream.Body, error) {
		return c.upstream.OpenBlobRange(ctx, r.Repo, as, item.Digest, item.Size, part)
	}
	representative := func(body *upstream.Body, err error) bool {
		return !part.Extra && (err != nil || !body.ReusesURL())
	}
	body, result := do(ctx, c, r, open, representative)
	if result.Err == nil {
		c.accepted.Add(blob, result.Accepted.key)
	}
	return body, result
}

// acceptedFirst puts first the credential that worked for the blob's last range, so that a rejected one is not sent again
// for each range. With alone it leaves out the others.
func (c *Client) acceptedFirst(blob repoBlob, credentials []Credential, alone bool) []Credential {
	key, known := c.accepted.Get(blob)
	i := slices.IndexFunc(credentials, func(credential Credential) bool { return credential.key == key })
	switch {
	case !known || i < 0:
		return credentials
	case alone:
		return credentials[i : i+1]
	default:
		return slices.Concat(credentials[i:i+1], credentials[:i], credentials[i+1:])
	}
}
