package usage

import (
	"fmt"
	"maps"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const (
	// maxReplicas is beyond any cluster; a larger number is a typing mistake.
	maxReplicas = 100_000
	// An image's size is known only once it is fetched. So that one huge image does not shut out small ones,
	// images of unknown size are still fetched until this many images have been rejected.
	maxRejected = 3
)

// parseReplicas reads a whole number from 1, or "all" as api.AllPeers.
func parseReplicas(text string) (replicas int, ok bool) {
	text = strings.TrimSpace(text)
	if strings.EqualFold(text, "all") {
		return api.AllPeers, true
	}
	if replicas, err := strconv.Atoi(text); err == nil && replicas >= 1 && replicas <= maxReplicas {
		return replicas, true
	}
	return 0, false
}

// limitReplicas returns the replicas that a cap grants, and whether those are fewer than asked for.
func limitReplicas(limit settings.Cap, replicas int) (granted int, capped bool) {
	if limit.Replicas > 0 && (replicas == api.AllPeers || replicas > limit.Replicas) {
		return limit.Replicas, true
	}
	return replicas, false
}

// PossibleReplicas returns how many of the wanted replicas a mesh of so many peers can have.
func PossibleReplicas(replicas, peers int) int {
	if replicas == api.AllPeers || replicas > peers {
		return max(peers, 1)
	}
	return replicas
}

// Budget hands out a namespace's bytes, first come first served.
type Budget struct {
	limit, used int64
	// replicas has the number already charged for each digest, because an image that is asked for twice is stored once.
	replicas map[string]int
	rejected map[string]bool
}

// newBudget returns an unspent budget of limit bytes. 0 is no limit.
func newBudget(limit int64) *Budget {
	return &Budget{limit: limit, replicas: map[string]int{}, rejected: map[string]bool{}}
}

func (b *Budget) clone() *Budget {
	return &Budget{limit: b.limit, used: b.used, replicas: maps.Clone(b.replicas), rejected: maps.Clone(b.rejected)}
}

// charge spends the bytes for the replicas of an image, and reports false if not enough is left.
func (b *Budget) charge(digest string, size int64, replicas int) bool {
	more := int64(replicas - b.replicas[digest])
	if b.limit == 0 || more <= 0 {
		return true
	}
	if size > (b.limit-b.used)/more { // it divides, because size*more could overflow
		b.rejected[digest] = true
		return false
	}
	b.used += max(size, 0) * more
	b.replicas[digest] = replicas
	return true
}

// AllowsUnknown reports whether an image of unknown size may still be fetched.
func (b *Budget) AllowsUnknown() bool { return len(b.rejected) < maxRejected }

// String says how much is spent.
func (b *Budget) String() string {
	return fmt.Sprintf("%s of the %s allowed are pinned, counting every replica",
		humanize.IBytes(uint64(b.used)), humanize.IBytes(uint64(b.limit)))
}
