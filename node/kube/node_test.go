package kube

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"

	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const plainNode = `{"metadata": {"labels": {"zone": "a"}}}`

// nodes is the world's Node objects, and what its peer has been told of its own.
type nodes struct {
	objects         map[string]string
	watches         map[string]chan string
	durableSelector string
	machine         Machine
}

func (w *world) SetMachine(durable bool, leaving string) {
	w.change(func() { w.machine = Machine{Durable: durable, Leaving: leaving} })
}

// setNode deletes the node for an empty object.
func (w *world) setNode(name, object string) {
	w.change(func() {
		if w.objects == nil {
			w.objects, w.watches = map[string]string{}, map[string]chan string{}
		}
		event := `{"type": "MODIFIED", "object": ` + object + "}"
		if object == "" {
			event = `{"type": "DELETED", "object": ` + w.objects[name] + "}"
		}
		if w.objects[name] = object; w.watches[name] != nil {
			w.watches[name] <- event
		}
	})
	synctest.Wait()
}

func (w *world) serveNode(r *http.Request) *http.Response {
	name, watch := strings.CutPrefix(r.URL.Query().Get("fieldSelector"), "metadata.name=")
	if !watch {
		status, object := http.StatusOK, w.objects[strings.TrimPrefix(r.URL.Path, "/api/v1/nodes/")]
		if object == "" {
			status, object = http.StatusNotFound, `{"reason": "NotFound"}`
		}
		return &http.Response{StatusCode: status, Body: io.NopCloser(strings.NewReader(object))}
	}
	events := make(chan string, 8)
	if w.watches[name] = events; w.objects[name] != "" {
		events <- `{"type": "ADDED", "object": ` + w.objects[name] + "}"
	}
	seconds, _ := strconv.Atoi(r.URL.Query().Get("timeoutSeconds"))
	reader, writer := io.Pipe()
	go func() {
		defer writer.Close()
		for end := time.After(time.Duration(seconds) * time.Second); ; {
			select {
			case event := <-events:
				fmt.Fprintln(writer, event)
			case <-end:
				return
			case <-r.Context().Done():
				return
			}
		}
	}()
	return &http.Response{StatusCode: http.StatusOK, Body: reader}
}

func TestAPeerDrainsWhileItsNodeIsLeaving(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{members: members(1)}
		follow(t, w)
		for object, want := range map[string]string{
			`{"spec": {"unschedulable": true}}`:                                         "is cordoned",
			`{"spec": {"taints": [{"key": "gpu"}, {"key": "karpenter.sh/disrupted"}]}}`: "has the taint karpenter.sh/disrupted",
			`{"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}}`:         "has the taint ToBeDeletedByClusterAutoscaler",
			`{"spec": {"taints": [{"key": "example.com/retiring"}]}}`:                   "has the taint example.com/retiring",
			`{"spec": {"taints": [{"key": "DeletionCandidateOfClusterAutoscaler"}]}}`:   "",
			`{"spec": {"taints": [{"key": "node.kubernetes.io/unreachable"}]}}`:         "",
			`{"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}`:               "is being deleted",
			"": "has been deleted",
		} {
			w.setNode("n0", object)
			w.change(func() { assert.Equal(t, want, w.machine.Leaving, object) })
			time.Sleep(2 * watchLife)
			w.change(func() { assert.Equal(t, want, w.machine.Leaving, object) })
			w.setNode("n0", plainNode)
			time.Sleep(unsettledPause)
			w.change(func() { assert.Empty(t, w.machine.Leaving, object) })
		}
	})
}

func TestDurableNodes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{members: members(1), nodes: nodes{durableSelector: "!spot"}}
		cluster := follow(t, w)
		w.change(func() { assert.True(t, w.machine.Durable) })
		w.change(func() { w.down = true })
		assert.Equal(t, Machine{Zone: "a", Durable: true}, cluster.Machine(t.Context()), "it is remembered")
		w.setNode("n0", `{"metadata": {"labels": {"spot": "true"}}}`)
		w.change(func() { assert.False(t, w.machine.Durable) })
		assert.False(t, cluster.Machine(t.Context()).Durable)

		time.Sleep(durableGrace)
		assert.Equal(t, api.CodeNoDurableCopy, cluster.Problems(append(members(2), api.Peer{Durable: true, State: "dead"}))[0].Code)
		assert.Empty(t, cluster.Problems(append(members(2), api.Peer{Durable: true, State: "alive"})))
	})
	_, err := New(&rest.Config{Host: "http://api.invalid"}, Config{DurableSelector: "pool in a"})
	assert.ErrorContains(t, err, "not a label selector")
}

func TestAwaitRemoval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{members: members(1)}
		cluster := follow(t, w)
		await := func(node string) bool {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			return cluster.AwaitRemoval(ctx, node)
		}
		assert.True(t, await("never-there"))
		w.setNode("n1", plainNode)
		require.False(t, await("n1"), "it may be rebooting")

		began := time.Now()
		time.AfterFunc(time.Minute, func() { w.setNode("n1", "") })
		assert.True(t, await("n1"))
		assert.Equal(t, time.Minute, time.Since(began))
		w.change(func() { w.down = true })
		assert.False(t, await("n1"), "an API server that fails says nothing")
	})
}
