package repair

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

func TestACredentialIsRetriedAfterAnOutageAndDroppedOnceRejected(t *testing.T) {
	for status, kept := range map[int]bool{http.StatusBadGateway: true, http.StatusUnauthorized: false, http.StatusForbidden: false} {
		synctest.Test(t, func(t *testing.T) {
			q, id := newQueue(), inventory.ID{Repo: "registry/app"}
			q.add(id, request{logins: []origin.Login{{}}})
			q.take(t.Context())
			q.finish(id, fmt.Errorf("linux/arm64: %w", oci.Errorf(status, "", "")))
			retry, _ := q.take(t.Context())
			assert.Equal(t, kept, retry.logins != nil, "after %d", status)
		})
	}
}

func TestARejectionDoesNotDropACredentialThatCameMeanwhile(t *testing.T) {
	q, id := newQueue(), inventory.ID{Repo: "registry/app"}
	q.add(id, request{logins: []origin.Login{{}}})
	q.take(t.Context())
	q.add(id, request{logins: []origin.Login{{}, {}}})
	q.finish(id, oci.Errorf(http.StatusUnauthorized, "", ""))
	retry, _ := q.take(t.Context())
	assert.Len(t, retry.logins, 2)
}
