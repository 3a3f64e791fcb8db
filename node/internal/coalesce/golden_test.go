package coalesce

import (
	"testing"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

func TestGoldenCalls(t *testing.T) {
	asked := subjectOf(Question{Repo: ref.Repository{Registry: "docker.io", Path: "team/app"}, Reference: "v1", Route: "route"})
	named := &answer{Digest: digest.FromString("manifest"), Size: 8, MediaType: "application/vnd.oci.image.index.v1+json"}
	golden.Call[joinRequest, joinReply](t, "tags.join",
		joinRequest{Subject: asked, CredentialHash: "hash", Unhashed: true},
		joinReply{Answer: named, Batch: 7, HasWaiters: true, NeedsHash: true, Full: true})
	golden.Call[report, struct{}](t, "tags.report", report{Batch: 7, Answer: named}, struct{}{})
}
