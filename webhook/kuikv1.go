package webhook

import (
	"crypto/sha1"
	"fmt"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// kube-image-keeper v1 kept each container's original name in an annotation of its own.
const (
	kuikV1Prefix     = "original-image-"
	kuikV1InitPrefix = "original-init-image-"
)

// IsKuikV1Annotation reports whether key is that of an annotation in which kube-image-keeper v1 kept an original name.
func IsKuikV1Annotation(key string) bool {
	return strings.HasPrefix(key, kuikV1Prefix) || strings.HasPrefix(key, kuikV1InitPrefix)
}

// KuikV1Original returns the name that a container had before kube-image-keeper v1 rewrote it to image.
func KuikV1Original(annotations map[string]string, container, image string) (string, bool) {
	if !strings.HasPrefix(image, "localhost:") {
		return "", false
	}
	// A name that would make the key too long was replaced with its hash.
	for _, name := range []string{container, fmt.Sprintf("%x", sha1.Sum([]byte(container)))} {
		for _, prefix := range []string{kuikV1Prefix, kuikV1InitPrefix} {
			if original := annotations[prefix+name]; ref.IsKuikV1Name(image, original) {
				return original, true
			}
		}
	}
	return "", false
}

// Original returns the name that a pod's container had before it became image, a name at
// endpoint, whether this webhook or that of kube-image-keeper v1 changed it.
func Original(annotations map[string]string, endpoint, container, image string) (string, bool) {
	if original, found := KuikV1Original(annotations, container, image); found && strings.HasPrefix(image, endpoint+"/") {
		return original, true
	}
	return ReadOriginals(annotations).Of(endpoint, container, image)
}
