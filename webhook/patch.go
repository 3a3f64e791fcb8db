package webhook

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

type operation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value any    `json:"value,omitempty"`
}

// patch is a JSON patch. It is built by hand and not by comparing two pods,
// which would drop the fields that are newer than our Kubernetes library.
type patch []operation

func (p *patch) setImage(field imageField, image string) {
	*p = append(*p, operation{"replace", field.path, image})
}

// annotate sets annotations on pod, and removes those whose value is empty.
func (p *patch) annotate(pod *corev1.Pod, values map[string]string) {
	exists := len(pod.Annotations) > 0
	for _, key := range slices.Sorted(maps.Keys(values)) {
		path := "/metadata/annotations/" + strings.ReplaceAll(key, "/", "~1")
		switch value := values[key]; {
		case value == pod.Annotations[key]:
		case value == "":
			*p = append(*p, operation{Op: "remove", Path: path})
		case exists:
			*p = append(*p, operation{"add", path, value})
		default:
			*p = append(*p, operation{"add", "/metadata/annotations", map[string]string{key: value}})
			exists = true
		}
	}
}

// imageField is one field of a pod that names an image.
type imageField struct {
	// key is the field's key in Originals, and path its JSON pointer.
	key, path, image string
	pullPolicy       corev1.PullPolicy
}

// fieldsOf returns the fields of the containers in one list of a pod's spec. list is its name in JSON.
func fieldsOf(list string, containers []corev1.Container) []imageField {
	fields := make([]imageField, len(containers))
	for i, c := range containers {
		fields[i] = imageField{c.Name, fmt.Sprintf("/spec/%s/%d/image", list, i), c.Image, c.ImagePullPolicy}
	}
	return fields
}

func containerFields(spec *corev1.PodSpec) []imageField {
	return append(fieldsOf("initContainers", spec.InitContainers), fieldsOf("containers", spec.Containers)...)
}

// ephemeralContainers returns a pod's ephemeral containers as ordinary ones.
func ephemeralContainers(spec *corev1.PodSpec) (containers []corev1.Container) {
	for _, c := range spec.EphemeralContainers {
		containers = append(containers, corev1.Container(c.EphemeralContainerCommon))
	}
	return containers
}

func volumeFields(spec *corev1.PodSpec) []imageField {
	var fields []imageField
	for i := range spec.Volumes {
		if v := &spec.Volumes[i]; v.Image != nil {
			path := fmt.Sprintf("/spec/volumes/%d/image/reference", i)
			fields = append(fields, imageField{volumePrefix + v.Name, path, v.Image.Reference, v.Image.PullPolicy})
		}
	}
	return fields
}

func find(fields []imageField, key string) (imageField, bool) {
	i := slices.IndexFunc(fields, func(s imageField) bool { return s.key == key })
	if i < 0 {
		return imageField{}, false
	}
	return fields[i], true
}

// Move changes where one container of an existing pod pulls from.
type Move struct {
	Container string
	To        Source
	// Original is the name at upstream, and Rewritten the name at the mesh.
	Original, Rewritten string
}

// MovePatch returns the JSON patch that makes moves. It also updates RescuesAnnotation, which tells the webhook not to undo them.
// The patch applies only to this resource version of the pod, so a container that has started since is left alone.
func MovePatch(pod *corev1.Pod, moves []Move, now time.Time) []byte {
	changes := patch{{"replace", "/metadata/resourceVersion", pod.ResourceVersion}}
	originals := ReadOriginals(pod.Annotations)
	rescues := ReadRescues(pod.Annotations)
	fields := containerFields(&pod.Spec)
	for _, move := range moves {
		field, found := find(fields, move.Container)
		if !found {
			continue
		}
		if move.To == SourceMesh {
			changes.setImage(field, move.Rewritten)
		} else {
			changes.setImage(field, move.Original)
		}
		originals[field.key] = move.Original
		rescues[field.key] = Rescue{To: move.To, Moves: rescues[field.key].Moves + 1, At: now.UTC().Truncate(time.Second)}
	}
	changes.annotate(pod, map[string]string{OriginalImagesAnnotation: writeMap(originals), RescuesAnnotation: writeMap(rescues)})
	return changes.encode()
}

func (p patch) encode() []byte {
	text, _ := json.Marshal(p) // its values are strings, and maps and structs of strings
	return text
}
