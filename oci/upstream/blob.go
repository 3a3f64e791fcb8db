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

// StatBlob confirms that the repository has a blob for this login, and returns its size.
func (c *Client) StatBlob(ctx context.Context, repo ref.Repository, login oci.Credential, d digest.Digest) (int64, error) {
	return c.ConfirmBlob(ctx, repo, login, d, -1)
}

// ConfirmBlob is StatBlob for a blob that a manifest lists with a size, or -1. The size that it returns may be another.
// It takes only an answer that is evidently about this blob, and reads the blob if no header shows that.
func (c *Client) ConfirmBlob(ctx context.Context, repo ref.Repository, login oci.Credential, d digest.Digest, listed int64) (int64, error) {
	if err := checkDigest(repo, d); err != nil {
		return 0, err
	}
	return ask(ctx, c, request{repo: repo, login: login, purpose: forContent}, func(ctx context.Context, s source) (int64, error) {
		ctx, cancel := context.WithTimeoutCause(ctx, c.timeouts.document, errSilent)
		defer cancel()
		// A HEAD's length can be wrong, so it is of use only to confirm a known one.
		if listed > 0 {
			if confirmed, err := s.headBlob(ctx, d, listed); confirmed || err != nil {
				return listed, err
			}
		}
		size, err := s.measureBlob(ctx, d, listed)
		if errors.Is(err, errBrokeOff) { // any connection may be cut once
			return s.measureBlob(ctx, d, listed)
		}
		return size, err
	})
}

func (s source) headBlob(ctx context.Context, d digest.Digest, size int64) (confirmed bool, err error) {
	r, err := s.do(ctx, query{method: http.MethodHead, target: s.target("blobs", d.String())})
	if err != nil {
		return false, err
	}
	// ECR Public refuses every HEAD of a blob, so here a denial proves nothing.
	if asksForPause(r) {
		return false, s.refusal(ctx, r, "blob "+d.String(), "BLOB_UNKNOWN")
	}
	r.discard()
	return r.StatusCode == http.StatusOK && namedDigest(r) == d && r.ContentLength == size && !isHTML(r.Header), nil
}

// measureBlob asks for one byte, and failing evidence from that, for all.
func (s source) measureBlob(ctx context.Context, d digest.Digest, listed int64) (int64, error) {
	want := wantedBlob{digest: d, size: -1}
	got, err := s.getBlob(ctx, want, 0, "bytes=0-0")
	if err != nil {
		return 0, err
	}
	if got.evident && got.size >= 0 && (listed < 0 || got.size == listed) {
		got.close()
		return got.size, nil
	}
	if got.partial {
		got.close()
		if got, err = s.getBlob(ctx, want, 0, ""); err != nil {
			return 0, err
		}
	}
	defer got.close()
	verifier := d.Verifier()
	size, err := io.Copy(verifier, io.LimitReader(got.body, max(got.size, listed, maxUnsized)))
	if err != nil {
		return 0, s.brokeOff(err)
	}
	if !verifier.Verified() {
		return 0, s.notTheBlob(d)
	}
	return size, nil
}

// OpenBlob reads a blob from offset. When the download is cut or stalls it resumes by itself, also where the
// registry has no ranges, and passes over a mirror that fails. The caller must check the digest.
// Close may be called while a Read is waiting.
func (c *Client) OpenBlob(ctx context.Context, repo ref.Repository, login oci.Credential, d digest.Digest, offset int64) (*Body, error) {
	return c.OpenSizedBlob(ctx, repo, login, d, -1, offset)
}

// OpenSizedBlob is OpenBlob for a blob whose size is known, or -1. A source that has another size is passed over.
func (c *Client) OpenSizedBlob(ctx context.Context, repo ref.Repository, login oci.Credential, d digest.Digest, size, offset int64) (*Body, error) {
	if err := checkDigest(repo, d); err != nil {
		return nil, err
	}
	if offset < 0 {
		return nil, oci.Errorf(http.StatusRequestedRangeNotSatisfiable, "RANGE_INVALID", "%s: offset %d is negative", repo, offset)
	}
	ctx, cancel := context.WithCancel(ctx)
	download := &download{
		client: c, ctx: ctx, cancel: cancel, offset: offset,
		request: request{repo: repo, login: login, purpose: forDownload}, want: wantedBlob{digest: d, size: size},
	}
	if err := download.begin(); err != nil {
		cancel()
		return nil, err
	}
	return &Body{ReadCloser: download, Size: download.want.size, MediaType: download.current.mediaType}, nil
}
