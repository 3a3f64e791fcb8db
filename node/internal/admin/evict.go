package admin

import (
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metadata"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/statusport"
)

// evict writes tombstones, which every holder acts on. For a tag it covers all the
// digests that the tag has pointed at, or an outage would bring an older one back under its name.
func (r *Routes) evict(ctx context.Context, request api.EvictRequest) (result api.EvictResult, _ error) {
	name, err := statusport.ParseImage(request.Image)
	if err != nil {
		return result, err
	}
	r.Records.RefreshPins(ctx)
	r.Records.Search(ctx, metadata.QueryFor(name))
	var tombstones []record.Entry
	for i, id := range r.Records.History(name) {
		image := r.Records.Image(id)
		if image == nil {
			continue
		}
		state := r.Assessor.Assess(id.Repo, image)
		isCurrent := i == 0
		switch {
		case state.Unwanted:
		case isCurrent && state.Demand.Pinned():
			owners := strings.Join(state.Demand.Owners, ", ")
			return result, statusport.Errorf(http.StatusConflict, "%s is pinned by %s; remove that pin first", name, owners)
		case !isCurrent && (state.Demand.Pinned() || r.Records.Tagged(id)):
			// This earlier digest is wanted under another name.
		default:
			tombstone := &record.Image{Root: image.Root, EvictedAt: image.LastUsed.Next(time.Now())}
			tombstones = append(tombstones, record.Entry{Repo: id.Repo, Image: tombstone})
			result.Digests = append(result.Digests, id.Digest.String())
		}
	}
	if len(tombstones) == 0 {
		return result, statusport.Errorf(http.StatusNotFound, "the mesh does not have %s; list what it has with: kuik-peer images", name)
	}
	r.Records.Publish(ctx, tombstones...)
	return result, nil
}
