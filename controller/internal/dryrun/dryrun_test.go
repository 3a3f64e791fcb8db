package dryrun

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/events"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/webhook"
)

func admits(checker *Checker, workload string) error {
	t := webhook.Trial{Rewritten: fixture.Pod("", fixture.Endpoint+"/app", ""), Unchanged: fixture.Pod("", "app", "")}
	t.Rewritten.GenerateName = workload
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	return checker.Admits(ctx, t)
}

func forbidden(why string) error {
	return apierrors.NewForbidden(corev1.Resource("pods"), "", errors.New(why))
}

func noLocalhost(pod *corev1.Pod) error {
	if strings.HasPrefix(pod.Spec.Containers[0].Image, "localhost") {
		return forbidden("no localhost")
	}
	return nil
}

func TestARolloutCostsOneDryRunAndAPolicyIsFollowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var runs atomic.Int32
		policy := func(*corev1.Pod) error { return nil }
		recorder := events.NewFakeRecorder(10)
		checker := New(func(_ context.Context, pod *corev1.Pod) error {
			runs.Add(1)
			time.Sleep(20 * time.Millisecond)
			return policy(pod)
		}, recorder)
		var rollout sync.WaitGroup
		for range 500 {
			rollout.Go(func() { assert.NoError(t, admits(checker, "web-")) })
		}
		rollout.Wait()
		assert.EqualValues(t, 1, runs.Load())

		policy = noLocalhost
		require.ErrorContains(t, admits(checker, "other-"), "PolicyRefusesRewriting: ")
		time.Sleep(resultTTL)
		require.ErrorContains(t, admits(checker, "web-"), "no localhost")
		require.Len(t, recorder.Events, 1)
		assert.Contains(t, <-recorder.Events, "no localhost")

		policy = func(*corev1.Pod) error { return apierrors.NewAlreadyExists(corev1.Resource("pods"), "web") }
		time.Sleep(resultTTL)
		assert.NoError(t, admits(checker, "web-"))
	})
}

func TestARefusalOfBothPodsIsNeitherReportedNorKept(t *testing.T) {
	answer := forbidden("exceeded quota")
	recorder := events.NewFakeRecorder(10)
	checker := New(func(context.Context, *corev1.Pod) error { return answer }, recorder)
	require.ErrorContains(t, admits(checker, "web-"), "exceeded quota")
	answer = nil
	assert.NoError(t, admits(checker, "web-"))
	assert.Empty(t, recorder.Events)
}

func TestWithoutAnAnswerTheNamespacesLastResultStands(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var slow, running atomic.Int32
		slow.Store(3)
		checker := New(func(context.Context, *corev1.Pod) error {
			assert.LessOrEqual(t, running.Add(1), int32(maxRunning))
			defer running.Add(-1)
			time.Sleep(time.Duration(slow.Load()) * time.Second)
			return nil
		}, events.NewFakeRecorder(10))
		require.ErrorIs(t, admits(checker, "web-"), errUndecided)
		checker.Wait()
		slow.Store(20)
		var flood sync.WaitGroup
		for i := range 10 * maxRunning {
			flood.Go(func() { assert.NoError(t, admits(checker, fmt.Sprint(i))) })
		}
		flood.Wait()
		checker.Wait()
	})
}
