package webhook

import (
	"encoding/json"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	// OriginalImagesAnnotation holds a pod's Originals as JSON.
	OriginalImagesAnnotation = "kuik-mesh.io/original-images"
	// RescuesAnnotation holds a pod's Rescues as JSON.
	RescuesAnnotation = "kuik-mesh.io/rescued"
	// NotRewrittenAnnotation says why a pod has kept image names that the operator's settings would have rewritten.
	NotRewrittenAnnotation = "kuik-mesh.io/not-rewritten"
	// ProbeLabel marks the dry-run pod that asks whether rewriting has begun.
	ProbeLabel = "kuik-mesh.io/probe"

	imageVolumesAnnotation = "kuik-mesh.io/image-volumes"
	// volumePrefix distinguishes a volume's key in Originals from that of a container with the same name.
	volumePrefix = "volume/"
)

// Originals maps the name of a container to its image as the user wrote it.
type Originals map[string]string

// ReadOriginals reads a pod's annotation. One that is damaged counts as empty.
func ReadOriginals(annotations map[string]string) Originals {
	return readMap[string](annotations[OriginalImagesAnnotation])
}

// Of returns the name that a container had before it was rewritten to image, and false if image is not at endpoint.
// Anybody can edit the annotation, so its spelling is used only if it rewrites to that same image.
func (o Originals) Of(endpoint, container, image string) (string, bool) {
	upstream, rewritten := ref.Original(endpoint, image)
	if !rewritten {
		return "", false
	}
	if again, err := ref.Rewrite(endpoint, o[container]); err == nil && again == image {
		return o[container], true
	}
	return upstream.String(), true
}

// Source is where a container pulls from.
type Source string

// A container pulls either through the mesh or from its registry.
const (
	SourceMesh     Source = "mesh"
	SourceUpstream Source = "upstream"
)

// Rescue records a failover: the controller has changed where a container pulls from.
type Rescue struct {
	To Source `json:"to"`
	// Moves counts the changes so far, in both directions.
	Moves int       `json:"moves"`
	At    time.Time `json:"at"`
}

// Rescues maps the name of a container to its latest Rescue.
type Rescues map[string]Rescue

// ReadRescues reads a pod's annotation. One that is damaged counts as empty.
func ReadRescues(annotations map[string]string) Rescues {
	return readMap[Rescue](annotations[RescuesAnnotation])
}

func readMap[Value any](text string) map[string]Value {
	var values map[string]Value
	if text == "" || json.Unmarshal([]byte(text), &values) != nil || values == nil {
		return map[string]Value{}
	}
	return values
}

func writeMap[Value any](values map[string]Value) string {
	if len(values) == 0 {
		return ""
	}
	text, _ := json.Marshal(values) // strings, numbers and times always encode
	return string(text)
}
