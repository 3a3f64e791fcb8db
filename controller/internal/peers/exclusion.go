package peers

import (
	"encoding/json"
	"time"
)

// ExclusionAnnotation marks the pod of a peer that its node's runtime cannot use.
// On the pod, the mark is deleted with the pod, and no single object grows with the number of such nodes.
const ExclusionAnnotation = "kuik-mesh.io/bypassed"

type exclusion struct {
	// ReadySince ties the mark to one run of the peer. A restart may have fixed the problem, so it ends the exclusion.
	ReadySince time.Time `json:"readySince"`
	Until      time.Time `json:"until"`
}

func readExclusion(annotations map[string]string) exclusion {
	var mark exclusion
	if json.Unmarshal([]byte(annotations[ExclusionAnnotation]), &mark) != nil {
		return exclusion{}
	}
	return mark
}

// Excluded reports whether pods on the peer's node are to keep their names.
func (p Peer) Excluded() bool {
	return p.State == Ready && p.exclusion.ReadySince.Equal(p.Since) && time.Now().Before(p.exclusion.Until)
}

// ExclusionUntil returns the value of ExclusionAnnotation that excludes the peer's node until the given time.
func (p Peer) ExclusionUntil(until time.Time) string {
	text, _ := json.Marshal(exclusion{p.Since.UTC(), until.UTC().Truncate(time.Second)}) // times always encode
	return string(text)
}
