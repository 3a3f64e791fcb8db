package upstream

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/opencontainers/go-digest"
)

const (
	maxSources = 256
	// sourceLifetime is how long after its last byte a download still counts as under way.
	sourceLifetime = time.Minute
	// maxSignedURLSize bounds the memory that a registry can occupy with its redirects.
	maxSignedURLSize = 16 << 10
)

// sourceKey names a blob in one repository for one credential. It is a hash, so that the cache holds no password.
type sourceKey [sha256.Size]byte

func sourceKeyOf(op operation, d digest.Digest) sourceKey {
	c := op.credential
	fields := []string{op.repo.String(), d.String(), c.Username, c.Password, c.IdentityToken, c.RegistryToken}
	return sha256.Sum256(fmt.Appendf(nil, "%q", fields))
}

// source is the host that has most recently accepted a request for a range of a blob.
type source struct {
	via *mirror // nil for the registry
	// issuedTo is the host and the credential that signedURL belongs to. A mirror's credential is not part of sourceKey.
	issuedTo  tokenKey
	signedURL atomic.Pointer[url.URL] // nil if there is none, or it was refused
	usedAt    atomic.Pointer[time.Time]
}

func (s *source) touch() { s.usedAt.Store(new(time.Now())) }

// recentSource returns nil unless the download is under way.
func (c *Client) recentSource(key sourceKey) *source {
	s, found := c.sources.Get(key)
	if !found || time.Since(*s.usedAt.Load()) > sourceLifetime {
		return nil
	}
	return s
}

// rememberSource returns the source of a response, which later ranges will find under key.
func (c *Client) rememberSource(key sourceKey, got blobResponse) *source {
	s, found := c.sources.Get(key)
	if !found || s.via != got.from.mirror || s.issuedTo != got.from.tokenKey() {
		s = &source{via: got.from.mirror, issuedTo: got.from.tokenKey()}
	}
	s.signedURL.Store(got.signedURL)
	s.touch()
	c.sources.Add(key, s)
	return s
}

// signedURLOf returns the URL on another site that has given this response without any authorization, or nil.
func signedURLOf(r apiResponse) *url.URL {
	if !r.crossSite || r.Request.Header.Get("Authorization") != "" || len(r.Request.URL.String()) > maxSignedURLSize {
		return nil
	}
	return r.Request.URL
}

// requestBlob sends a GET for a blob, to the signed URL of an earlier range if that still works. Storage services write
// the expiry into URLs in many ways, so it is not read: an expired URL is refused, and the host is asked for a new one.
func (rc repoClient) requestBlob(ctx context.Context, d digest.Digest, byteRange string) (apiResponse, error) {
	req := apiRequest{method: http.MethodGet, target: rc.target("blobs", d.String()), byteRange: byteRange}
	if rc.source == nil || byteRange == "" || rc.source.issuedTo != rc.tokenKey() {
		return rc.do(ctx, req)
	}
	signed := rc.source.signedURL.Load()
	if signed == nil {
		return rc.do(ctx, req)
	}
	response, err := rc.hop(ctx, req, signed, "") //nolint:bodyclose // the caller closes it
	if err != nil {
		if ctx.Err() == nil {
			rc.source.signedURL.CompareAndSwap(signed, nil)
		}
		return apiResponse{}, rc.unreachable(fmt.Errorf("following its redirect to %s: %w", site(signed), err))
	}
	r := apiResponse{Response: response, crossSite: true, reusedURL: true}
	if r.StatusCode == http.StatusPartialContent && !isHTML(r.Header) || asksToBackOff(r) {
		return r, nil
	}
	r.discard()
	rc.source.signedURL.CompareAndSwap(signed, nil)
	return rc.do(ctx, req)
}
