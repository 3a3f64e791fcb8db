package exclusions

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"regexp"
	"slices"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/webhook"
)

const (
	// When an exclusion expires, one pod tries the mesh again. Nothing else would show that a node or a credential has been fixed.
	shortTTL = time.Hour      // for a node, and for a registry that refused the peer
	longTTL  = 24 * time.Hour // for a registry that the peer could not reach

	maxEntries    = 256
	maxCandidates = 1024
	writeTimeout  = 10 * time.Second
)

var authFailure = regexp.MustCompile(`(?i)\b40[13]\b|unauthorized|denied|authorization failed|authentication required`)

// Config has the dependencies of a Learner.
type Config struct {
	List   *List
	Client client.Writer
	// Settings names the ConfigMap, whose namespace is also that of the peers.
	Settings client.ObjectKey
	Events   events.EventRecorder
	Log      *slog.Logger
}

// Learner turns failovers into exclusions. Only the leader fails pods over, so only its Learner has work.
type Learner struct {
	config    Config
	confirmed chan candidate
	// candidates has the containers that have failed over to their registries, and have not yet started.
	candidates *lru.Cache[containerID, candidate]
}

type containerID struct {
	pod  types.UID
	name string
}

// candidate becomes an exclusion if its container starts from original, its name at the registry.
// message is how the pull through the mesh failed.
type candidate struct {
	entry
	original, message string
}

// NewLearner returns a Learner, which writes no entry until it is Run.
func NewLearner(config Config) *Learner {
	candidates, _ := lru.New[containerID, candidate](maxCandidates) // the size is positive
	return &Learner{config: config, confirmed: make(chan candidate, maxEntries), candidates: candidates}
}

// ObserveFailover records that a container has been sent to its registry, after a pull from endpoint failed with message.
func (l *Learner) ObserveFailover(ctx context.Context, pod *corev1.Pod, move webhook.Move, peer peers.Peer, endpoint, message string) {
	image, err := ref.Parse(move.Original)
	// If the peer was not ready for all of the pod's life, that explains the failure, and nothing needs excluding.
	if err != nil || peer.State != peers.Ready || pod.Status.StartTime == nil || !peer.Since.Before(pod.Status.StartTime.Time) {
		return
	}
	if endpointUnreachable(endpoint, message) {
		l.excludeNode(ctx, peer, message)
		return
	}
	found := entry{Registry: image.Repository.Registry, Path: image.Repository.Path, NodeCredential: authFailure.MatchString(message)}
	if found.NodeCredential && len(pod.Spec.ImagePullSecrets) > 0 {
		return // one tenant's secret may be at fault, which is no reason to exclude anything for others
	}
	l.candidates.Add(containerID{pod.UID, move.Container}, candidate{found, move.Original, message})
}

// endpointUnreachable reports whether message says that the runtime could not connect to the endpoint. All runtimes are written
// in Go, whose HTTP client then quotes the method and the URL. A response timeout does not match: a slow peer is not the node's fault.
func endpointUnreachable(endpoint, message string) bool {
	request := `(?:Get|Head|Post) \\*"https?://` + regexp.QuoteMeta(endpoint) + `/[^" ]*": `
	return regexp.MustCompile(request + `(?:dial |proxyconnect |tls: |http: server gave )`).MatchString(message)
}

func (l *Learner) excludeNode(ctx context.Context, peer peers.Peer, message string) {
	if peer.Excluded() {
		return
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: l.config.Settings.Namespace, Name: peer.Pod}}
	if err := l.annotate(ctx, pod, peers.ExclusionAnnotation, peer.ExclusionUntil(time.Now().Add(shortTTL))); err != nil {
		return
	}
	const code = api.CodeNodeBypassed
	l.config.Events.Eventf(pod, nil, corev1.EventTypeWarning, string(code), "Bypass",
		"Pods on %s keep their image names, because its runtime cannot use its peer: %.600s. %s", peer.Node, message, code.Kind().Cure)
}

// ObservePod confirms the candidates among a pod's containers that now run from their registries.
func (l *Learner) ObservePod(pod *corev1.Pod) {
	if pod.Annotations[webhook.RescuesAnnotation] == "" {
		return
	}
	containers := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		id := containerID{pod.UID, status.Name}
		pending, found := l.candidates.Peek(id)
		if !found || status.State.Waiting != nil || status.ImageID == "" {
			continue
		}
		l.candidates.Remove(id)
		// More than one move means that the registry failed the runtime too, so the cause was an outage.
		movedOnce := webhook.ReadRescues(pod.Annotations)[status.Name].Moves == 1
		runsOriginal := func(c corev1.Container) bool { return c.Name == status.Name && c.Image == pending.original }
		if movedOnce && slices.ContainsFunc(containers, runsOriginal) {
			select {
			case l.confirmed <- pending:
			default: // the queue is full; the next pod of that image will confirm it again
			}
		}
	}
}

// Run publishes the confirmed candidates until ctx ends.
func (l *Learner) Run(ctx context.Context) error {
	for {
		select {
		case confirmed := <-l.confirmed:
			l.publish(ctx, confirmed)
		case <-ctx.Done():
			return nil
		}
	}
}

func (l *Learner) publish(ctx context.Context, confirmed candidate) {
	ttl := longTTL
	if confirmed.NodeCredential {
		ttl = shortTTL
	}
	confirmed.Until = time.Now().Add(ttl).UTC().Truncate(time.Second)
	entries, scope := l.config.List.with(confirmed.entry)
	if scope == "" {
		return
	}
	text, _ := json.Marshal(entries) // strings and times always encode
	configMap := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: l.config.Settings.Namespace, Name: l.config.Settings.Name}}
	if err := l.annotate(ctx, configMap, Annotation, string(text)); err != nil {
		return
	}
	l.config.List.Load(configMap)
	// Kubernetes merges Events that differ only in their note, so the action has the scope too.
	const code = api.CodeRegistryBypassed
	l.config.Events.Eventf(configMap, nil, corev1.EventTypeWarning, string(code), fmt.Sprintf("Bypass %.100s", scope),
		"Images of %s keep their names, because runtimes pull them and peers cannot: %.400s. %s", scope, confirmed.message, code.Kind().Cure)
}

// annotate sets one annotation. It logs the error that it returns.
func (l *Learner) annotate(ctx context.Context, object client.Object, key, value string) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	patch := client.MergeFrom(object.DeepCopyObject().(client.Object))
	object.SetAnnotations(map[string]string{key: value})
	err := l.config.Client.Patch(ctx, object, patch)
	if err != nil {
		l.config.Log.Warn("cannot record an exclusion; pods will keep failing over", "on", object.GetName(), "error", err)
	}
	return err
}
