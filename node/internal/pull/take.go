package pull

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/kuik-mesh/kuik-mesh/node/internal/access"
	"github.com/kuik-mesh/kuik-mesh/node/internal/fetch"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ledger"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/tags"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

// verdictPatience is how long upstream has to say who may read an image that was taken.
const verdictPatience = 10 * time.Second

// Running is an image that this node's runtime has pulled, on the word of whoever has the mesh secret. Only
// that ties the runtime's content to a repository: its store has no names, and knowing a digest proves nothing.
type Running struct {
	// Name has the digest, and the tag if the runtime pulled it by that.
	Name       ref.Image
	Credential oci.Credential
	// Open means that no pod has needed a login of its own for the repository.
	Open bool
}

// Take brings what the runtime has of an image into the mesh, verified and without a download.
// It reports whether the mesh then has all of it, for every platform.
func (p *Puller) Take(ctx context.Context, running Running) (whole bool, _ error) {
	name, inv := running.Name, p.Inventory
	if p.Content == nil {
		return false, oci.Errorf(http.StatusNotFound, "UNSUPPORTED", "this peer does not read its runtime's content; give it --containerd-content")
	}
	if err := p.Origin.Allows(name.Repository.Registry); err != nil {
		return false, err
	}
	id := inventory.ID{Repo: name.Repository.String(), Digest: name.Digest}
	defer inv.Use(id)()
	inv.Ledger.Thorough(ctx, ledger.Query{Repo: id.Repo, Tag: name.Tag, Digest: id.Digest})
	image := inv.Ledger.Image(id.Repo, id.Digest)
	if image == nil || !inv.Servable(image) {
		t := &taking{Puller: p, repo: name.Repository, image: image}
		defer t.release()
		if err := t.gather(ctx, id.Digest); err != nil {
			return false, fmt.Errorf("taking %s from the runtime: %w", name, err)
		}
		image = t.image
		p.Log.Info("took an image from the runtime", "image", name.String(), "bytes", t.bytes, "items_missing", t.missing)
	}
	updates := []record.Entry{{Repo: id.Repo, Image: merged(merged(image, image.Used(time.Now())), p.judge(ctx, running, image))}}
	// What the mesh has heard of a tag is newer than a running pod's word.
	if name.Tag != "" && inv.Ledger.Tag(id.Repo, name.Tag) == nil {
		head, _ := tags.Observe(record.Move{}, record.Move{}, id.Digest, time.Now(), inv.Mesh.Name())
		updates = append(updates, record.Entry{Repo: id.Repo, Tag: &record.Tag{Name: name.Tag, History: []record.Move{head}}})
	}
	inv.Ledger.Publish(ctx, updates...)
	if len(inv.Covered(image)) > 0 || !inv.Servable(image) {
		inv.Claim(id)
	}
	inv.Ledger.Save()
	return inv.Assess(id.Repo, cmp.Or(inv.Ledger.Image(id.Repo, id.Digest), image)).Whole, nil
}

func merged(image, update *record.Image) *record.Image {
	return record.Merge(record.Entry{Image: image}, record.Entry{Image: update}).Image
}

// judge returns the update that says who may read the image. A grant needs upstream's yes, here as everywhere.
func (p *Puller) judge(ctx context.Context, running Running, image *record.Image) *record.Image {
	repo, update := running.Name.Repository, &record.Image{Root: image.Root}
	if image.Visibility == record.Public {
		return update
	}
	asking, cancel := context.WithTimeout(ctx, verdictPatience)
	defer cancel()
	_, anonymous := origin.Ask(asking, p.Origin, origin.Question{Repo: repo, Logins: []origin.Login{{}}, Optional: true}, func(none oci.Credential) (upstream.Resolved, error) {
		return p.Origin.ConfirmManifest(asking, repo, none, image.Root.Digest, image.Root.Size)
	})
	answer := access.Classify(oci.StatusOf(anonymous.Err))
	logins := slices.DeleteFunc(p.Origin.Logins(repo, running.Credential), origin.Login.Anonymous)
	// An image that runs without any login can be run on this node by every pod.
	open := running.Open && len(logins) == 0 && image.Visibility == record.Unknown && p.Inventory.Ledger.Grants(repo.String()) == nil
	switch {
	case anonymous.Err == nil:
		update.Visibility = record.Public
	case open && (answer == access.Outage || answer == access.Missing):
		update.Visibility = record.Public
	case answer != access.Outage && len(logins) > 0:
		// The image may be gone, but a login that can list the repository is one that upstream accepts for it.
		_, outcome := origin.Ask(asking, p.Origin, origin.Question{Repo: repo, Logins: logins, Optional: true}, func(login oci.Credential) ([]string, error) {
			return p.Origin.Tags(asking, repo, login)
		})
		if outcome.Err == nil {
			p.noteAcceptance(ctx, ref.Image{Repository: repo, Digest: image.Root.Digest}, image, outcome.Accepted)
		}
	}
	return update
}

// taking builds an image's record aside, from what the runtime has for this node's platform.
type taking struct {
	*Puller
	repo  ref.Repository
	image *record.Image
	// holds keep the items from being evicted before a claim lists them.
	holds   []func()
	bytes   int64
	missing int
}

func (t *taking) release() {
	for _, release := range t.holds {
		release()
	}
}

func (t *taking) gather(ctx context.Context, root digest.Digest) error {
	body, err := t.readManifest(root)
	if err != nil {
		return err
	}
	if t.image == nil {
		t.image = &record.Image{Root: record.Item{Digest: root, Size: int64(len(body)), MediaType: mediaTypeOf(body)}}
	}
	platform := t.Inventory.Mesh.View().Member(t.Inventory.Mesh.Name()).Platform
	// Each manifest that is read may list more, and Learn bounds how much.
	for tried := map[digest.Digest]bool{}; ; {
		items, _ := t.image.Needs(platform)
		if items = slices.DeleteFunc(items, func(item record.Item) bool { return tried[item.Digest] }); len(items) == 0 {
			return nil
		}
		for _, item := range items {
			tried[item.Digest] = true
			// A runtime may discard layers once it has unpacked them. Those are left to a download.
			if err := t.take(ctx, item); errors.Is(err, fs.ErrNotExist) || errors.Is(err, store.ErrMismatch) || errors.Is(err, store.ErrBusy) {
				t.missing++
				t.Log.Debug("the runtime has no good copy", "digest", item.Digest, "error", err)
			} else if err = cmp.Or(err, ctx.Err()); err != nil {
				return err
			}
		}
	}
}

func (t *taking) take(ctx context.Context, item record.Item) error {
	var content io.Reader
	if item.IsManifest() {
		body, err := t.readManifest(item.Digest)
		if err != nil {
			return err
		}
		update, err := inventory.Learn(t.image, item, body)
		if err != nil {
			return err
		}
		t.image, content = merged(t.image, update), bytes.NewReader(body)
	} else {
		file, err := t.Content(item.Digest)
		if err != nil {
			return err
		}
		defer file.Close()
		if info, err := file.Stat(); err != nil || info.Size() != item.Size {
			return cmp.Or(err, store.ErrMismatch)
		}
		content = file
	}
	want := fetch.Want{Repo: t.repo, Image: t.image.Root.Digest, Item: item, Public: t.image.Visibility == record.Public}
	release, err := t.Fetcher.Receive(ctx, want, content)
	if err != nil {
		return err
	}
	t.holds, t.bytes = append(t.holds, release), t.bytes+item.Size
	if update := t.image.Proving(item.Digest); update != nil {
		t.image = merged(t.image, update)
	}
	return nil
}

func (t *taking) readManifest(d digest.Digest) ([]byte, error) {
	file, err := t.Content(d)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	body, err := io.ReadAll(io.LimitReader(file, manifest.MaxSize))
	if err == nil && d.Algorithm().FromBytes(body) != d {
		err = fmt.Errorf("%w %s", store.ErrMismatch, d)
	}
	return body, err
}

// mediaTypeOf stands in for the header that the registry sent. Only OCI's manifests may leave their type out.
func mediaTypeOf(body []byte) string {
	var fields struct {
		MediaType string
		Manifests []json.RawMessage
	}
	if _ = json.Unmarshal(body, &fields); fields.Manifests != nil { // Learn refuses what is not JSON
		return cmp.Or(fields.MediaType, v1.MediaTypeImageIndex)
	}
	return cmp.Or(fields.MediaType, v1.MediaTypeImageManifest)
}
