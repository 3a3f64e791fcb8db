package admission

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/webhook"
)

const (
	probeImage = "example.invalid/probe:v1"
	// probeStreak is how many probes in a row must succeed, which makes it likely that every controller pod has answered one.
	probeStreak = 5
)

// ErrPolicy means that the webhook works, and leaves pods alone because a policy would refuse them otherwise.
var ErrPolicy = errors.New("pods keep their image names")

// AwaitRewriting returns once the API server rewrites pods. It probes with dry runs in the controller's namespace, so no pod is created.
// image is that of the probe pod, and may be empty.
func AwaitRewriting(ctx context.Context, cluster client.Client, namespace, image string) error {
	problem := errors.New("no time was allowed")
	for streak := 0; streak < probeStreak; {
		delay := 50 * time.Millisecond
		switch err := probe(ctx, cluster, namespace, cmp.Or(image, probeImage)); {
		case err == nil:
			streak++
		case errors.Is(err, ErrPolicy):
			return err
		case ctx.Err() == nil:
			problem = err
			streak = 0
			delay = 500 * time.Millisecond
		}
		if !loop.Sleep(ctx, delay) {
			return fmt.Errorf("pods are not being rewritten: %w", problem)
		}
	}
	return nil
}

func probe(ctx context.Context, cluster client.Client, namespace, image string) error {
	labels := map[string]string{webhook.ProbeLabel: "true"}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, GenerateName: "kuik-mesh-probe-", Labels: labels},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "probe", Image: image}}},
	}
	if err := cluster.Create(ctx, pod, client.DryRunAll); err != nil {
		return fmt.Errorf("the probe pod was refused: %w", err)
	}
	if reason := pod.Annotations[webhook.NotRewrittenAnnotation]; strings.HasPrefix(reason, string(api.CodePolicyRefusesRewriting)) {
		return fmt.Errorf("%w: %s", ErrPolicy, reason)
	} else if reason != "" {
		return errors.New(reason)
	}
	if pod.Annotations[webhook.OriginalImagesAnnotation] == "" {
		return errors.New("the probe pod kept its image; " +
			"check that a peer's pod is ready, and that the API server can reach the controller's webhook port")
	}
	return nil
}
