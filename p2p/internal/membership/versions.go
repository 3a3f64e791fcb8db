package membership

import "fmt"

// The versions of the peer protocol that this release speaks. The first release talks only to peers whose
// oldest is 1, so add features as Capabilities, and raise OldestProtocol only to give up on such peers.
const (
	OldestProtocol = 1
	NewestProtocol = 1
)

// Versions is a range of versions of the peer protocol, with both ends included.
type Versions struct{ Min, Max int }

func (v Versions) overlaps(other Versions) bool { return v.Min <= other.Max && other.Min <= v.Max }

// String returns "1", "1 to 3" or, for the zero value, "unknown".
func (v Versions) String() string {
	switch {
	case v == Versions{}:
		return "unknown"
	case v.Min == v.Max:
		return fmt.Sprint(v.Min)
	default:
		return fmt.Sprintf("%d to %d", v.Min, v.Max)
	}
}
