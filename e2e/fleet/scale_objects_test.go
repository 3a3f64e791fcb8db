//go:build e2e

package fleet

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"net/http"
	"path"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/util/uuid"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	// Every pod of a workload has a sidecar, and each Deployment has earlier revisions.
	sidecar          = "sidecar"
	earlierRevisions = 3
	// putsPerTransaction keeps a request below etcd's limit of 1.5 MiB.
	putsPerTransaction = 64
)

// population is the size of a made-up cluster. Each node has a peer's pod, which counts among the pods.
type population struct{ nodes, pods, namespaces, deployments int }

func nodeName(i int) string {
	return fmt.Sprintf("ip-10-0-%d-%d.eu-west-1.compute.internal", i/250, i%250)
}

func appName(deployment int) string  { return fmt.Sprint("app-", deployment) }
func repositoryOf(app string) string { return registry + "/teams/" + app }
func digestOf(app string) string     { return fmt.Sprintf("sha256:%064x", app) }
func teamName(i int) string          { return fmt.Sprint("team-", i) }

// metaOf has the annotations and managed fields that make up much of a real object.
func metaOf(namespace, name string) metav1.ObjectMeta {
	var fields []string
	for i := range 90 {
		fields = append(fields, fmt.Sprintf(`"f:some-managed-field-%d":{}`, i))
	}
	return metav1.ObjectMeta{
		Namespace: namespace, Name: name, UID: uuid.NewUUID(), CreationTimestamp: metav1.Now(),
		Labels:      map[string]string{"app.kubernetes.io/name": "shop", "app.kubernetes.io/version": "v1", "pod-template-hash": "5d9c7b8f6d"},
		Annotations: map[string]string{"example.com/configuration": strings.Repeat("x", 1000)},
		ManagedFields: []metav1.ManagedFieldsEntry{{
			Manager: "kubelet", Operation: metav1.ManagedFieldsOperationUpdate, APIVersion: "v1", FieldsType: "FieldsV1",
			FieldsV1: metav1.NewFieldsV1("{" + strings.Join(fields, ",") + "}"),
		}},
	}
}

func typicalNode(i int) *corev1.Node {
	node := &corev1.Node{ObjectMeta: metaOf("", nodeName(i)), Spec: corev1.NodeSpec{ProviderID: fmt.Sprintf("aws:///eu-west-1a/i-%017x", i)}}
	node.Labels[corev1.LabelOSStable] = "linux"
	node.Status.Capacity = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("16"), corev1.ResourceMemory: resource.MustParse("64Gi")}
	// A kubelet reports its 50 largest images.
	for image := range 50 {
		app := appName(image)
		names := []string{repositoryOf(app) + "@" + digestOf(app), repositoryOf(app) + ":v1"}
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{Names: names, SizeBytes: 1 << 27})
	}
	return node
}

func typicalSpec(image string) corev1.PodSpec {
	spec := corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Image: image}, {Name: sidecar, Image: repositoryOf(sidecar) + ":v1"}}}
	for i := range 30 {
		container := &spec.Containers[i%2]
		container.Env = append(container.Env, corev1.EnvVar{Name: fmt.Sprint("SETTING_", i), Value: strings.Repeat("v", 40)})
	}
	return spec
}

func typicalDeployment(namespace, name, image string) *appsv1.Deployment {
	meta := metaOf(namespace, name)
	template := corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: meta.Labels}, Spec: typicalSpec(image)}
	return &appsv1.Deployment{ObjectMeta: meta, Spec: appsv1.DeploymentSpec{Selector: &metav1.LabelSelector{MatchLabels: meta.Labels}, Template: template}}
}

// running gives a pod the status that a kubelet would, an hour after starting it.
func running(pod *corev1.Pod, node, ip string) *corev1.Pod {
	started := metav1.NewTime(time.Now().Add(-time.Hour))
	pod.Spec.NodeName = node
	pod.Status = corev1.PodStatus{Phase: corev1.PodRunning, PodIP: ip, PodIPs: []corev1.PodIP{{IP: ip}}, StartTime: &started}
	for _, kind := range []corev1.PodConditionType{corev1.PodScheduled, corev1.PodInitialized, corev1.ContainersReady, corev1.PodReady} {
		pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: started})
	}
	for _, container := range pod.Spec.Containers {
		repository := container.Image[:strings.LastIndex(container.Image, ":")]
		pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses, corev1.ContainerStatus{
			Name: container.Name, Image: container.Image, Ready: true, ContainerID: "containerd://" + strings.Repeat("c", 64),
			ImageID: repository + "@" + digestOf(repository[strings.LastIndex(repository, "/")+1:]),
			State:   corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: started}},
		})
	}
	return pod
}

// objects yields the cluster's objects, each with the name under which the API server stores its kind.
// peerPod is the template of the peers' pods, and peerAddress gives each its IP.
func (p population) objects(peerPod corev1.PodTemplateSpec, peerAddress func(node int) string) iter.Seq2[string, client.Object] {
	return func(yield func(string, client.Object) bool) {
		more := true
		add := func(resource string, object client.Object) { more = more && yield(resource, object) }
		for i := range p.namespaces {
			add("namespaces", &corev1.Namespace{ObjectMeta: metaOf("", teamName(i)), Status: corev1.NamespaceStatus{Phase: corev1.NamespaceActive}})
			add("serviceaccounts", &corev1.ServiceAccount{ObjectMeta: metaOf(teamName(i), "default")})
		}
		for i := range p.nodes {
			add("minions", typicalNode(i))
			pod := &corev1.Pod{ObjectMeta: metaOf(system, fmt.Sprint("peer-", i)), Spec: peerPod.Spec}
			pod.Labels = peerPod.Labels
			add("pods", running(pod, nodeName(i), peerAddress(i)))
		}
		for i := range p.deployments {
			deployment := typicalDeployment(teamName(i%p.namespaces), appName(i), repositoryOf(appName(i))+":v1")
			add("deployments", deployment)
			for revision := range int32(1 + earlierRevisions) {
				set := &appsv1.ReplicaSet{ObjectMeta: metaOf(deployment.Namespace, fmt.Sprint(deployment.Name, "-", revision))}
				set.Annotations = map[string]string{"deployment.kubernetes.io/revision": fmt.Sprint(revision + 1)}
				set.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(deployment, appsv1.SchemeGroupVersion.WithKind("Deployment"))}
				set.Spec = appsv1.ReplicaSetSpec{Replicas: new(revision / earlierRevisions), Selector: deployment.Spec.Selector, Template: deployment.Spec.Template}
				add("replicasets", set)
			}
		}
		for i := range p.pods - p.nodes {
			app := i % p.deployments
			pod := &corev1.Pod{ObjectMeta: metaOf(teamName(app%p.namespaces), fmt.Sprint(appName(app), "-5d9c7b8f6d-", i))}
			pod.Spec = typicalSpec(repositoryOf(appName(app)) + ":v1")
			// The webhook has rewritten it.
			originals := map[string]string{}
			for j := range pod.Spec.Containers {
				container := &pod.Spec.Containers[j]
				originals[container.Name] = container.Image
				container.Image = "localhost:7439/" + container.Image
			}
			text, _ := json.Marshal(originals) // strings always encode
			pod.Annotations["kuik-mesh.io/original-images"] = string(text)
			add("pods", running(pod, nodeName(i%p.nodes), "127.0.0.1"))
		}
	}
}

// etcdPut is an operation of a transaction in etcd's JSON API.
type etcdPut struct {
	Put struct {
		Key   []byte `json:"key"`
		Value []byte `json:"value"`
	} `json:"request_put"`
}

// store writes objects to etcd as the API server would, which then serves them as its own. Creating each through the
// API server, and then writing its status, takes ten times as long. It returns the bytes stored, by resource.
func (c *cluster) store(ctx context.Context, objects iter.Seq2[string, client.Object]) (map[string]int, error) {
	serializer := protobuf.NewSerializer(c.Scheme(), c.Scheme())
	sizes := map[string]int{}
	var puts []etcdPut
	for resource, object := range objects {
		kind, err := c.GroupVersionKindFor(object)
		if err != nil {
			return nil, err
		}
		object.GetObjectKind().SetGroupVersionKind(kind)
		var value bytes.Buffer
		if err := serializer.Encode(object, &value); err != nil {
			return nil, err
		}
		sizes[resource] += value.Len()
		var put etcdPut
		put.Put.Key = []byte(path.Join("/registry", resource, object.GetNamespace(), object.GetName()))
		put.Put.Value = value.Bytes()
		puts = append(puts, put)
		if len(puts) == putsPerTransaction {
			if err := c.commit(ctx, puts); err != nil {
				return nil, err
			}
			puts = nil
		}
	}
	return sizes, c.commit(ctx, puts)
}

func (c *cluster) commit(ctx context.Context, puts []etcdPut) error {
	body, err := json.Marshal(map[string][]etcdPut{"success": puts})
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+c.address(1)+etcdPort+"/v3/kv/txn", bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("etcd answers %s: %s", response.Status, text)
	}
	return err
}
