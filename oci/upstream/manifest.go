package upstream

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// acceptManifests names every type, since a registry that misses one converts
// the manifest and so changes its digest.
const acceptManifests = v1.MediaTypeImageIndex + ", " + v1.MediaTypeImageManifest +
	", application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json, */*"

// Resolved is the manifest that a reference points at.
type Resolved struct {
	Digest    digest.Digest
	Size      int64
	MediaType string
	// Body is set only when a GET was needed, and then matches Digest.
	Body []byte
}

// Body is content on its way. The caller must close it.
type Body struct {
	io.ReadCloser
	Size      int64 // of the whole content; -1 if unknown
	MediaType string
}

// Resolve asks with HEAD, which Docker Hub does not count, and with GET only
// where that tells too little. The reference is a tag or a digest.
func (c *Client) Resolve(ctx context.Context, repo ref.Repository, login oci.Credential, reference string) (Resolved, error) {
	return c.resolve(ctx, repo, login, reference, -1)
}

// ConfirmManifest confirms that the repository has a known manifest for this login. A HEAD counts only if it has the right size.
func (c *Client) ConfirmManifest(ctx context.Context, repo ref.Repository, login oci.Credential, d digest.Digest, size int64) (Resolved, error) {
	if err := checkDigest(repo, d); err != nil {
		return Resolved{}, err
	}
	return c.resolve(ctx, repo, login, d.String(), size)
}

func (c *Client) resolve(ctx context.Context, repo ref.Repository, login oci.Credential, reference string, size int64) (Resolved, error) {
	r, pinned, err := manifestRequest(repo, login, reference)
	if err != nil {
		return Resolved{}, err
	}
	return ask(ctx, c, r, func(ctx context.Context, s source) (Resolved, error) {
		found, usable, err := s.headManifest(ctx, reference, pinned)
		if err != nil || usable && (size < 0 || found.Size == size) {
			return found, err
		}
		return s.getManifest(ctx, reference, pinned)
	})
}

// GetManifest is Resolve without the HEAD, for when that has turned out to be wrong.
func (c *Client) GetManifest(ctx context.Context, repo ref.Repository, login oci.Credential, reference string) (Resolved, error) {
	r, pinned, err := manifestRequest(repo, login, reference)
	if err != nil {
		return Resolved{}, err
	}
	return ask(ctx, c, r, func(ctx context.Context, s source) (Resolved, error) { return s.getManifest(ctx, reference, pinned) })
}

func manifestRequest(repo ref.Repository, login oci.Credential, reference string) (r request, pinned digest.Digest, err error) {
	r = request{repo: repo, login: login, purpose: forTags}
	err = ref.CheckTag(reference)
	if strings.Contains(reference, ":") {
		r.purpose = forContent
		pinned, err = ref.ParseDigest(reference)
	}
	if err != nil {
		return r, "", oci.Errorf(http.StatusBadRequest, "MANIFEST_INVALID", "%s: %v", repo, err)
	}
	return r, pinned, nil
}

// OpenManifest fetches a manifest and checks it against its digest.
func (c *Client) OpenManifest(ctx context.Context, repo ref.Repository, login oci.Credential, d digest.Digest) (*Body, error) {
	if err := checkDigest(repo, d); err != nil {
		return nil, err
	}
	found, err := c.GetManifest(ctx, repo, login, d.String())
	if err != nil {
		return nil, err
	}
	return &Body{ReadCloser: io.NopCloser(bytes.NewReader(found.Body)), Size: found.Size, MediaType: found.MediaType}, nil
}

func checkDigest(repo ref.Repository, d digest.Digest) error {
	if _, err := ref.ParseDigest(d.String()); err != nil {
		return oci.Errorf(http.StatusBadRequest, "DIGEST_INVALID", "%s: %v", repo, err)
	}
	return nil
}

// target is the URL of something in the source's repository.
func (s source) target(kind, name string) url.URL {
	return s.withNamespace(url.URL{Path: s.api(s.path + "/" + kind + "/" + name)})
}

func (s source) withNamespace(target url.URL) url.URL {
	if s.ns != "" && !target.Query().Has("ns") {
		target.RawQuery = strings.TrimPrefix(target.RawQuery+"&ns="+url.QueryEscape(s.ns), "&")
	}
	return target
}

func (s source) headManifest(ctx context.Context, reference string, pinned digest.Digest) (found Resolved, usable bool, err error) {
	r, err := s.do(ctx, query{method: http.MethodHead, target: s.target("manifests", reference), accept: acceptManifests})
	if err != nil {
		return Resolved{}, false, err
	}
	// Other failures may be HEAD's alone, and have no body that shows who gave them.
	if asksForPause(r) || r.StatusCode == http.StatusUnauthorized && !r.foreign && parseChallenge(r.Header) != nil {
		return Resolved{}, false, s.refusal(ctx, r, "manifest "+reference, "MANIFEST_UNKNOWN")
	}
	r.discard()
	found = Resolved{Digest: namedDigest(r), Size: r.ContentLength, MediaType: r.Header.Get("Content-Type")}
	// A login page answers 200 too. Only a registry names both the digest and a manifest's type.
	namesIt := found.Digest != "" && (pinned == "" || found.Digest == pinned)
	evident := r.StatusCode == http.StatusOK && namesIt && manifest.IsMediaType(found.MediaType)
	if !evident || found.Size <= 0 || found.Size > manifest.MaxSize || len(encodingsOf(r.Header)) > 0 {
		return Resolved{}, false, nil
	}
	return found, true, nil
}

// asksForPause reports whether a reply asks not to be followed by another request.
func asksForPause(r reply) bool {
	return r.StatusCode == http.StatusTooManyRequests || r.StatusCode >= 500 && r.Header.Get("Retry-After") != ""
}

func namedDigest(r reply) digest.Digest {
	named, _ := ref.ParseDigest(r.Header.Get("Docker-Content-Digest")) // a bad one counts as none
	return named
}

func (s source) getManifest(ctx context.Context, reference string, pinned digest.Digest) (Resolved, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, s.client.timeouts.document, errSilent)
	defer cancel()
	r, err := s.do(ctx, query{method: http.MethodGet, target: s.target("manifests", reference), accept: acceptManifests})
	if err != nil {
		return Resolved{}, err
	}
	if r.StatusCode != http.StatusOK {
		return Resolved{}, s.refusal(ctx, r, "manifest "+reference, "MANIFEST_UNKNOWN")
	}
	body, fits, err := s.readDocument(r, manifest.MaxSize)
	if err != nil {
		return Resolved{}, err
	}
	if !fits && isHTML(r.Header) {
		return Resolved{}, s.notAManifest(reference)
	}
	if !fits {
		return Resolved{}, s.oversized(reference)
	}
	mediaType := r.Header.Get("Content-Type")
	want := cmp.Or(pinned, namedDigest(r), digest.FromBytes(body))
	if got := want.Algorithm().FromBytes(body); got != want {
		// A signed schema 1 manifest never matches its digest, and deserves the better message.
		if _, err := manifest.Parse(mediaType, body); err != nil && strings.HasSuffix(mediaType, "+prettyjws") {
			return Resolved{}, oci.Errorf(oci.StatusOf(err), "MANIFEST_INVALID", "%s: %v", s.label, err)
		}
		return Resolved{}, s.nonsense("it sent bytes with digest %s for manifest %s", got, want)
	}
	mediaType, isManifest := manifest.Identify(mediaType, body)
	// What matches a digest that was asked for is that content, whatever its format.
	if !isManifest && (pinned == "" || !json.Valid(body)) {
		return Resolved{}, s.notAManifest(reference)
	}
	return Resolved{Digest: want, Size: int64(len(body)), MediaType: mediaType, Body: body}, nil
}

func (s source) notAManifest(reference string) error {
	return s.nonsense("what it sent for %s is not a manifest; is a login page in the way?", reference)
}

// readDocument reads, decodes and closes a body, unless it has more than limit bytes.
func (s source) readDocument(r reply, limit int64) (body []byte, fits bool, err error) {
	defer r.Body.Close()
	if r.ContentLength > limit {
		return nil, false, nil
	}
	if body, err = readDecoded(r.Response, limit); err != nil {
		return nil, false, s.silence(err)
	}
	return body, int64(len(body)) <= limit, nil
}

// oversized is a 4xx, because it is the image's fault and not an outage.
func (s source) oversized(reference string) error {
	return oci.Errorf(http.StatusUnprocessableEntity, "MANIFEST_INVALID", "%s: manifest %s has more than %d bytes, which is the limit", s.label, reference, manifest.MaxSize)
}
