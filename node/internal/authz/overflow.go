package authz

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// dailyGrants is how many grants of the last day a record may have before it takes only credentials that are used again.
	// At that rate, the record keeps an unused grant for a month.
	dailyGrants = 32
	// An overflow grant is stored on the first overflowCopies shard owners. It is looked for on more, since peers may have joined.
	overflowCopies = 3
	overflowSearch = 5
)

// overflow keeps the grants that their repository's record does not take.
//
// Where each node has a token of its own, a rollout makes a grant for each node. In the record, those would push out every
// other grant, and travel with every pull. So they stay on the peer that made them and on some shard owners, which are asked for one at a time.
type overflow struct {
	mesh    *mesh.Mesh
	records Records
	table   *GrantTable
	store   mesh.Method[storeRequest, storeReply]
	find    mesh.Method[findRequest, record.Grant]
	// admitting keeps a burst of requests from all finding room in the record.
	admitting sync.Mutex
}

type storeRequest struct {
	Repo  string       `cbor:"1,keyasint"`
	Grant record.Grant `cbor:"2,keyasint"`
	// MayRecord lets the shard owner put the grant in the record instead.
	MayRecord bool `cbor:"3,keyasint,omitempty"`
}

type storeReply struct {
	Recorded bool `cbor:"1,keyasint,omitempty"`
}

type findRequest struct {
	Repo           string `cbor:"1,keyasint"`
	CredentialHash string `cbor:"2,keyasint"`
}

func newOverflow(cfg Config) *overflow {
	o := &overflow{
		mesh: cfg.Mesh, records: cfg.Records, table: cfg.Table,
		store: mesh.Method[storeRequest, storeReply]{Name: "grants.store", Patience: cfg.PeerTimeout},
		find:  mesh.Method[findRequest, record.Grant]{Name: "grants.find", Patience: cfg.PeerTimeout},
	}
	mesh.Handle(o.mesh, o.store, o.handleStore)
	mesh.Handle(o.mesh, o.find, func(_ context.Context, _ mesh.Member, request findRequest) (record.Grant, error) {
		return o.table.get(request.Repo, request.CredentialHash), nil
	})
	return o
}

// mayExist reports whether a repository can have overflow grants. A record never shrinks, so a small one has taken them all.
func mayExist(grants *record.Grants) bool { return grants != nil && len(grants.All) >= dailyGrants }

// take keeps a new grant and returns true, unless it belongs in the record. The first shard owner decides, since
// in a rollout every peer finds room in its own copy of the record.
func (o *overflow) take(ctx context.Context, repo string, grant record.Grant) bool {
	owners := o.owners(repo, overflowCopies)
	if len(owners) == 0 || !o.mesh.View().Shared.Has(capability.OverflowGrants) {
		return false
	}
	// It is stored first, so that this peer's other pulls do not make the credential look as if it were used again.
	o.table.put(repo, grant)
	for i, owner := range owners {
		reply, err := mesh.Call(ctx, o.mesh, owner, o.store, storeRequest{Repo: repo, Grant: grant, MayRecord: true})
		if err == nil && reply.Recorded {
			break
		}
		if err == nil {
			o.storeOn(ctx, owners[i+1:], repo, grant)
			return true
		}
	}
	o.table.remove(repo, grant.CredentialHash)
	return false
}

func (o *overflow) handleStore(_ context.Context, _ mesh.Member, request storeRequest) (storeReply, error) {
	o.admitting.Lock()
	defer o.admitting.Unlock()
	if !request.MayRecord || !o.admits(request.Repo, request.Grant) {
		o.table.put(request.Repo, request.Grant)
		return storeReply{}, nil
	}
	o.records.Write(record.Entry{Repo: request.Repo, Grants: &record.Grants{All: []record.Grant{request.Grant}}})
	return storeReply{Recorded: true}, nil
}

// admits reports whether a grant belongs in the record. One that comes again is for a credential that a second peer has
// used, or that has lasted until its grant's renewal, and so is not one node's token.
func (o *overflow) admits(repo string, grant record.Grant) bool {
	grants := o.records.Grants(repo)
	earlier := o.table.get(repo, grant.CredentialHash)
	comesAgain := earlier.Updated != 0 && earlier.Updated != grant.Updated
	if !mayExist(grants) || comesAgain || grants.Of(grant.CredentialHash).Updated != 0 {
		return true
	}
	return time.Since(grants.All[dailyGrants-1].Updated.Time()) > 24*time.Hour // they are newest first
}

// revoke replaces the copies of a grant, which would count again once the record has dropped its revocation.
func (o *overflow) revoke(ctx context.Context, repo string, grant record.Grant) {
	o.table.put(repo, grant)
	o.storeOn(ctx, o.owners(repo, overflowSearch), repo, grant)
}

func (o *overflow) storeOn(ctx context.Context, owners []string, repo string, grant record.Grant) {
	var calling sync.WaitGroup
	for _, owner := range owners {
		calling.Go(func() {
			_, _ = mesh.Call(ctx, o.mesh, owner, o.store, storeRequest{Repo: repo, Grant: grant}) // other peers have it too
		})
	}
	calling.Wait()
}

// refresh merges what the shard owners have for one credential.
func (o *overflow) refresh(ctx context.Context, repo, credentialHash string) {
	var calling sync.WaitGroup
	for _, owner := range o.owners(repo, overflowSearch) {
		calling.Go(func() {
			found, err := mesh.Call(ctx, o.mesh, owner, o.find, findRequest{Repo: repo, CredentialHash: credentialHash})
			if err == nil && found.Updated != 0 {
				o.table.put(repo, found)
			}
		})
	}
	calling.Wait()
}

// owners returns those of the repository's first n shard owners that can be called.
func (o *overflow) owners(repo string, n int) []string {
	view := o.mesh.View()
	return slices.DeleteFunc(rank.First(repo, view.Live, n), func(name string) bool {
		member := view.Member(name)
		return !member.Responsive() || !member.Capabilities.Has(capability.OverflowGrants)
	})
}
