package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metadata"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

// image stops at the first step that fails, as a pull would.
func (d *Doctor) image(ctx context.Context, image ref.Image, caller oci.Credential) (found checks) {
	repo := image.Repository
	if err := d.Upstream.Allows(repo.Registry); err != nil {
		found.add(api.StepRegistry, api.ResultFailed, "Allow it on the peers, or keep its images out of the mesh.", "%v", err)
		return found
	}
	found, reached := d.registry(ctx, repo.Registry, api.ResultFailed)
	if !reached {
		return found
	}
	credentials := d.Registries.Credentials(repo, caller)
	resolved, response := send(ctx, d, repo, credentials, func(ctx context.Context, credential oci.Credential) (upstream.Resolved, error) {
		return d.Upstream.Resolve(ctx, repo, credential, image.Reference())
	})
	found = append(found, checkCredentials(image, response)...)
	if response.Err != nil {
		return found
	}
	accepted := []registries.Credential{response.Accepted}
	platform := d.Mesh.View().Member(d.Mesh.Name()).Platform
	blob, response := send(ctx, d, repo, accepted, func(ctx context.Context, credential oci.Credential) (digest.Digest, error) {
		return d.someBlob(ctx, repo, credential, resolved, platform)
	})
	if response.Err != nil {
		found.add(api.StepManifest, api.ResultFailed, manifestCure(response.Err), "%s is %s, but: %v", image, resolved.Digest, response.Err)
		return found
	}
	found.pass(api.StepManifest, "%s is %s", image, resolved.Digest)
	if blob == "" {
		found.skip(api.StepLayer, "the image has none in its registry")
		return found
	}
	_, response = send(ctx, d, repo, accepted, func(ctx context.Context, credential oci.Credential) (int, error) {
		body, err := d.Upstream.OpenBlob(ctx, repo, credential, blob, 0)
		if err != nil {
			return 0, err
		}
		defer body.Close()
		return io.ReadFull(body, make([]byte, 1))
	})
	if response.Err != nil {
		found.add(api.StepLayer, api.ResultFailed, "Registries often serve layers from another host: let the node reach that one too.",
			"%v", response.Err)
	} else {
		found.pass(api.StepLayer, "the first bytes of %s arrive", blob)
	}
	return found
}

// send gives each credential's try a timeout of its own.
func send[T any](
	ctx context.Context, d *Doctor, repo ref.Repository, credentials []registries.Credential,
	do func(context.Context, oci.Credential) (T, error),
) (T, registries.Result) {
	request := registries.Request{Repo: repo, Credentials: credentials}
	return registries.Do(ctx, d.Registries, request, func(credential oci.Credential) (T, error) {
		ctx, cancel := context.WithTimeoutCause(ctx, stepTimeout, fmt.Errorf("no answer within %s", stepTimeout))
		defer cancel()
		return do(ctx, credential)
	})
}

// checkCredentials tells a bad credential from a missing image or an outage, which are the manifest's failures.
func checkCredentials(image ref.Image, response registries.Result) (found checks) {
	result := api.ResultFailed
	if response.Err == nil {
		result = api.ResultWarning
	}
	var other error
	for _, failure := range response.Failures {
		switch status := oci.StatusOf(failure.Err); {
		case errors.Is(failure.Err, registries.ErrOwnCredential):
			found.add(api.StepLogin, result, "Check the credential helper or plugin, and what it needs to run.",
				"%s: %v", failure.Credential.Describe(), failure.Err)
		case status != http.StatusUnauthorized && status != http.StatusForbidden:
			other = failure.Err
		case failure.Credential.Anonymous():
			found.add(api.StepLogin, result, "Check the name. For a private image, run this where 'docker login' was used, or set DOCKER_CONFIG.",
				"%v", failure.Err)
		default:
			found.add(api.StepLogin, result, "Renew that credential, or give it the right to read "+image.Repository.String()+".",
				"%s is refused: %v", failure.Credential.Describe(), failure.Err)
		}
	}
	switch {
	case response.Err == nil:
		found.pass(api.StepLogin, "%s is accepted", response.Accepted.Describe())
	case other != nil:
		found.add(api.StepManifest, api.ResultFailed, manifestCure(other), "%v", other)
	case len(found) == 0:
		found.add(api.StepLogin, result, "Check the peer's credentials.", "%v", response.Err)
	}
	return found
}

func manifestCure(err error) string {
	switch status := oci.StatusOf(err); {
	case status == http.StatusNotFound:
		return "Check the name and the tag. Some registries also say this of a private image without a credential."
	case status == http.StatusTooManyRequests:
		return "Wait for the rate limit to pass, or use a credential with a higher one."
	case status == 0 || status >= http.StatusInternalServerError:
		return "Check the registry, and that the node may reach its token service."
	default:
		return "Check the image, and the registry's policy for it."
	}
}

// someBlob finds the last blob of a platform. It prefers the mesh's record, since registries count each manifest that is read.
func (d *Doctor) someBlob(
	ctx context.Context, repo ref.Repository, credential oci.Credential, root upstream.Resolved, platform string,
) (digest.Digest, error) {
	d.Records.Refresh(ctx, metadata.Query{Repo: repo.String(), Digest: root.Digest})
	if image := d.Records.Image(record.ImageID{Repo: repo.String(), Digest: root.Digest}); image != nil {
		items, _ := image.Required(platform)
		items = slices.DeleteFunc(items, func(item record.Item) bool { return item.IsManifest() || item.Size == 0 })
		if len(items) > 0 {
			return items[len(items)-1].Digest, nil
		}
	}
	for next, depth := root.Digest, 0; depth <= manifest.MaxDepth; depth++ {
		parsed, err := d.readManifest(ctx, repo, credential, next)
		if err != nil {
			return "", err
		}
		if len(parsed.Children) == 0 {
			blobs := slices.DeleteFunc(parsed.Blobs, func(blob manifest.Descriptor) bool { return blob.Foreign || blob.Size == 0 })
			if len(blobs) == 0 {
				return "", nil
			}
			return blobs[len(blobs)-1].Digest, nil
		}
		fitting := manifest.Choose(platform, parsed.Children)
		if len(fitting) == 0 {
			return "", oci.Errorf(http.StatusUnprocessableEntity, "MANIFEST_UNKNOWN", "it has no manifest for %s, this node's platform", platform)
		}
		next = fitting[0].Digest
	}
	return "", oci.Errorf(http.StatusUnprocessableEntity, "MANIFEST_INVALID", "it nests indexes more than %d deep", manifest.MaxDepth)
}

func (d *Doctor) readManifest(
	ctx context.Context, repo ref.Repository, credential oci.Credential, of digest.Digest,
) (manifest.Manifest, error) {
	body, err := d.Upstream.OpenManifest(ctx, repo, credential, of)
	if err != nil {
		return manifest.Manifest{}, err
	}
	defer body.Close()
	text, err := io.ReadAll(body)
	if err != nil {
		return manifest.Manifest{}, err
	}
	return manifest.Parse(body.MediaType, text)
}
