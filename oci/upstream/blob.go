package upstream

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// StatBlob confirms that the repository has a blob for this credential, and returns its size.
func (c *Client) StatBlob(ctx context.Context, repo ref.Repository, credential oci.Credential, d digest.Digest) (int64, error) {
	return c.ConfirmBlob(ctx, repo, credential, d, -1)
}

// ConfirmBlob is StatBlob for a blob whose size is listed in a manifest; listed is -1 if it is not. The returned size
// may differ from listed. Only a response that is clearly about this blob is accepted. If no header shows that, the blob
// is read and verified.
func (c *Client) ConfirmBlob(
	ctx context.Context, repo ref.Repository, credential oci.Credential, d digest.Digest, listed int64,
) (int64, error) {
	if err := checkDigest(repo, d); err != nil {
		return 0, err
	}
	op := operation{repo: repo, credential: credential, purpose: forContent}
	return tryHostsWithRetry(ctx, c, op, func(ctx context.Context, rc repoClient) (int64, error) {
		ctx, cancel := context.WithTimeoutCause(ctx, c.timeouts.document, errTimeout)
		defer cancel()
		// The length in a response to HEAD can be wrong, so it is used only to confirm a known size.
		if listed > 0 {
			if confirmed, err := rc.headBlob(ctx, d, listed); confirmed || err != nil {
				return listed, err
			}
		}
		size, err := rc.measureBlob(ctx, d, listed)
		if errors.Is(err, errInterrupted) { // one interruption can happen to any connection
			return rc.measureBlob(ctx, d, listed)
		}
		return size, err
	})
}

func (rc repoClient) headBlob(ctx context.Context, d digest.Digest, size int64) (confirmed bool, err error) {
	r, err := rc.do(ctx, apiRequest{method: http.MethodHead, target: rc.target("blobs", d.String())})
	if err != nil {
		return false, err
	}
	// ECR Public denies every HEAD of a blob, so a denial is not returned here, and the caller tries GET.
	if asksToBackOff(r) {
		return false, rc.errorFrom(ctx, r, "blob "+d.String(), "BLOB_UNKNOWN")
	}
	r.discard()
	return r.StatusCode == http.StatusOK && namedDigest(r) == d && r.ContentLength == size && !isHTML(r.Header), nil
}

// measureBlob returns the blob's size. It requests one byte, and reads the complete blob if that response does not
// confirm it.
func (rc repoClient) measureBlob(ctx context.Context, d digest.Digest, listed int64) (int64, error) {
	want := expectedBlob{digest: d, size: -1}
	got, err := rc.getBlob(ctx, want, 0, "bytes=0-0")
	if err != nil {
		return 0, err
	}
	if got.confirmed && got.size >= 0 && (listed < 0 || got.size == listed) {
		got.close()
		return got.size, nil
	}
	if got.partial {
		got.close()
		got, err = rc.getBlob(ctx, want, 0, "")
		if err != nil {
			return 0, err
		}
	}
	defer got.close()
	verifier := d.Verifier()
	size, err := io.Copy(verifier, io.LimitReader(got.body, max(got.size, listed, maxUnsized)))
	if err != nil {
		return 0, rc.interrupted(err)
	}
	if !verifier.Verified() {
		return 0, rc.notTheBlob(d)
	}
	return size, nil
}

// OpenBlob reads a blob from offset. A download that is interrupted or stalls is resumed, also if the registry does not
// support ranges, and moves to the next host if a mirror fails. The caller must verify the digest. Close may be called
// while a Read is waiting.
func (c *Client) OpenBlob(
	ctx context.Context, repo ref.Repository, credential oci.Credential, d digest.Digest, offset int64,
) (*Body, error) {
	return c.OpenSizedBlob(ctx, repo, credential, d, -1, offset)
}

// OpenSizedBlob is OpenBlob with the blob's expected size, or -1 if that is unknown. A host that reports another size is
// skipped.
func (c *Client) OpenSizedBlob(
	ctx context.Context, repo ref.Repository, credential oci.Credential, d digest.Digest, size, offset int64,
) (*Body, error) {
	op := operation{repo: repo, credential: credential, purpose: forDownload}
	return c.openDownload(ctx, op, expectedBlob{digest: d, size: size}, Range{Start: offset}, nil)
}
