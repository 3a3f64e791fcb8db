package replication

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

func TestACredentialIsRetriedAfterAnOutageAndDroppedOnceRejected(t *testing.T) {
	for status, kept := range map[int]bool{http.StatusBadGateway: true, http.StatusUnauthorized: false, http.StatusForbidden: false} {
		synctest.Test(t, func(t *testing.T) {
			q, id := newQueue(), record.ImageID{Repo: "registry/app"}
			q.add(id, task{credentials: []registries.Credential{{}}})
			q.next(t.Context())
			q.finish(id, fmt.Errorf("linux/arm64: %w", oci.Errorf(status, "", "")))
			retry, _ := q.next(t.Context())
			assert.Equal(t, kept, retry.task.credentials != nil, "after %d", status)
		})
	}
}

func TestARejectionDoesNotDropACredentialThatCameMeanwhile(t *testing.T) {
	q, id := newQueue(), record.ImageID{Repo: "registry/app"}
	q.add(id, task{credentials: []registries.Credential{{}}})
	q.next(t.Context())
	q.add(id, task{credentials: []registries.Credential{{}, {}}})
	q.finish(id, oci.Errorf(http.StatusUnauthorized, "", ""))
	retry, _ := q.next(t.Context())
	assert.Len(t, retry.task.credentials, 2)
}

func TestAnImageThatDropsToItsLastReplicaWaitsForNoOtherJob(t *testing.T) {
	q := newQueue()
	idOf := func(i int) record.ImageID { return record.ImageID{Repo: fmt.Sprint("registry/app", i)} }
	for i := range pacing.CopiesAtOnce {
		q.add(idOf(i), task{offered: true, replicas: 2})
		_, wait := q.tryNext()
		assert.Zero(t, wait)
	}
	waiting := idOf(pacing.CopiesAtOnce)
	q.add(waiting, task{offered: true, replicas: 2})
	_, wait := q.tryNext()
	assert.Positive(t, wait)

	assert.True(t, q.reprioritize(waiting, 1))
	started, _ := q.tryNext()
	assert.Equal(t, waiting, started.id)
}
