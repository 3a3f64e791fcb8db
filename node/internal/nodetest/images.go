package nodetest

import (
	"context"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// NewImage returns a small image, for Platform unless others are given. Equal arguments give equal images.
func NewImage(seed int, platforms ...string) *testregistry.Image {
	return testregistry.NewImage(testregistry.Spec{Seed: seed, Layers: []int64{2048}, Platforms: platforms})
}

// Push puts an image upstream in Repo.
func (c *Cluster) Push(tag string, image *testregistry.Image) *testregistry.Image {
	return c.Upstream.Push(Path, tag, image)
}

// Repository is Repo, parsed.
func Repository() ref.Repository {
	repo, _ := ref.ParseRepository(Repo) // the name is valid
	return repo
}

// Tagged names a tag of Repo.
func Tagged(tag string) ref.Image { return ref.Image{Repository: Repository(), Tag: tag} }

// ID names an image of Repo.
func ID(image *testregistry.Image) record.ImageID {
	return record.ImageID{Repo: Repo, Digest: image.Digest}
}

// Root returns an image's top manifest as an item.
func Root(image *testregistry.Image) record.Item {
	top := image.Top()
	return record.Item{Digest: top.Digest, Size: top.Size, MediaType: top.MediaType}
}

// Credential parses "user:password". The empty string is the anonymous credential.
func Credential(text string) oci.Credential {
	username, password, _ := strings.Cut(text, ":")
	return oci.Credential{Username: username, Password: password}
}

// Pull pulls a tag or digest of Repo through the peer's pull endpoint, as a runtime would.
func (p *Peer) Pull(reference, credential string) (digest.Digest, error) {
	return p.Client(Path, credential).Pull(p.t.Context(), reference)
}

// Client returns a runtime that asks the peer's pull endpoint for a repository of Upstream.
func (p *Peer) Client(path, credential string) *testregistry.Client {
	dial := func(ctx context.Context, _, address string) (net.Conn, error) { return p.Host.Dial(ctx, address, nil) }
	return &testregistry.Client{
		Address: pullAddress, Repository: strings.Replace(Registry, ":", "__", 1) + "/" + path, Login: credential,
		HTTP: &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}},
	}
}

// Prefetch gives the peer a complete replica of a tag of Repo.
func (p *Peer) Prefetch(tag, credential string) {
	p.t.Helper()
	_, _, err := p.Backend.Prefetch(p.t.Context(), Tagged(tag), Credential(credential), false)
	require.NoError(p.t, err)
	time.Sleep(time.Second) // the pull ends, and its records reach the other peers
}

// Stores reports whether the peer's blob store has all the blobs of an image.
func (p *Peer) Stores(image *testregistry.Image) bool {
	return !slices.ContainsFunc(image.Blobs, func(blob testregistry.Blob) bool { return !p.Blobs.Has(blob.Digest, blob.Size) })
}

// State returns the peer's assessment of an image, of which it must have a record.
func (p *Peer) State(image *testregistry.Image) replica.State {
	p.t.Helper()
	recorded := p.Records.Image(ID(image))
	require.NotNil(p.t, recorded, "%s has no record of the image", p.Name)
	return p.Assessor.Assess(Repo, recorded)
}

// Pin adds a pin on a tag of Repo for the owner "test". 0 replicas are the default number.
func (p *Peer) Pin(tag string, replicas int) {
	p.t.Helper()
	_, err := p.Pins.Change(p.t.Context(), api.PinChange{Owner: "test", Add: []api.Pin{{Image: Repo + ":" + tag, Copies: replicas}}})
	require.NoError(p.t, err)
}

// Holders returns the peers that report a complete replica of an image.
func (c *Cluster) Holders(image *testregistry.Image) []*Peer {
	return slices.DeleteFunc(slices.Clone(c.Peers), func(p *Peer) bool {
		recorded := p.Records.Image(ID(image))
		return recorded == nil || !recorded.Replica(p.Name).CoversAny()
	})
}

// BlobPath returns the file in which the peer stores a blob.
func (p *Peer) BlobPath(d digest.Digest) string {
	return filepath.Join(p.Dir, "blobs", d.Algorithm().String(), d.Encoded())
}
