package authz

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

func TestATableKeepsItsNewestGrantsThroughARestartUnlessItsFileIsDamaged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewGrantTable(nil)
		ctx, stop := context.WithCancel(t.Context())
		saves := make(chan []byte, 2)
		go table.SaveChanges(ctx, func(data []byte) { saves <- data })
		table.put("repo", record.Grant{CredentialHash: "hash", Updated: 1})
		require.True(t, NewGrantTable(<-saves).get("repo", "hash").Valid())

		table.put("repo", record.Grant{CredentialHash: "hash", Updated: 2, Revoked: true})
		table.put("repo", record.Grant{CredentialHash: "hash", Updated: 1})
		stop()
		saved := <-saves
		assert.True(t, NewGrantTable(saved).get("repo", "hash").Revoked)
		assert.Zero(t, NewGrantTable(saved).get("other", "hash").Updated)

		for i := range saved {
			damaged := slices.Clone(saved)
			damaged[i] ^= 1
			assert.True(t, NewGrantTable(damaged).isEmpty())
			assert.True(t, NewGrantTable(saved[:i]).isEmpty())
		}
	})
}
