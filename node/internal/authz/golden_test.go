package authz

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

func TestGoldenOverflow(t *testing.T) {
	const repo = "docker.io/team/app"
	grant := record.Grant{CredentialHash: "hash", Updated: 1_700_000_000_000, Revoked: true, NotFound: []string{"v1"}}
	golden.Call[storeRequest, storeReply](t, "grants.store", storeRequest{Repo: repo, Grant: grant, MayRecord: true}, storeReply{Recorded: true})
	golden.Call[findRequest, record.Grant](t, "grants.find", findRequest{Repo: repo, CredentialHash: "hash"}, grant)

	table := NewGrantTable(nil)
	table.put(repo, grant)
	saved := golden.Equal(t, "table", table.encode())
	assert.Equal(t, grant, NewGrantTable(saved).get(repo, "hash"))
}
