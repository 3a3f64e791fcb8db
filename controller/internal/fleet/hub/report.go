package hub

import (
	"cmp"
	"context"
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
)

// A member's report is truncated to these limits, so that it cannot bloat the status of an ImageSet that other members share.
const (
	maxProblems = 16
	maxMessage  = 500
	maxImages   = 500
	// maxLeftovers bounds the copies in a report that are no longer placed on the member, and that it could not delete.
	maxLeftovers = 8
)

// Each report is a write to the API server, and every change to a set makes all its members report.
// Without a limit on those writes, they would slow down the rest of a burst of changes.
const (
	minWriteRate = 15 // per second
	writeBurst   = 200
)

var reasonPattern = regexp.MustCompile(`^[A-Za-z]{1,64}$`)

func sanitizeReason(text string) string {
	if !reasonPattern.MatchString(text) {
		return "Unreadable"
	}
	return text
}

func printable(text string, limit int) string {
	if len(text) > limit {
		text = text[:limit] + "..."
	}
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, strings.ToValidUTF8(text, ""))
}

func sanitizeVitals(v v1alpha1.Vitals) v1alpha1.Vitals {
	problems := v.Problems[:min(len(v.Problems), maxProblems)]
	for i, problem := range problems {
		problems[i] = v1alpha1.MemberProblem{Code: sanitizeReason(problem.Code), Message: printable(problem.Message, maxMessage)}
	}
	free := max(v.FreeBytes, 0)
	return v1alpha1.Vitals{
		Version: printable(v.Version, 64), Mode: v1alpha1.Mode(sanitizeReason(string(v.Mode))), Labels: printable(v.Labels, 4096),
		Health: sanitizeReason(v.Health), Peers: max(v.Peers, 0), Problems: problems,
		CapacityBytes: max(v.CapacityBytes, 0), FreeBytes: free, Free: humanize.IBytes(uint64(free)),
	}
}

func sanitizeSets(reported []v1alpha1.CopyStatus, m *member) (sets []v1alpha1.CopyStatus) {
	placed := map[string]bool{}
	for _, set := range m.sets {
		placed[set.Key()] = true
	}
	leftovers := 0
	for _, status := range reported {
		if !placed[status.Set] {
			leftovers++
			if leftovers > maxLeftovers {
				continue
			}
		}
		delete(placed, status.Set)
		sets = append(sets, v1alpha1.CopyStatus{
			Set: printable(status.Set, 320), Revision: printable(status.Revision, 64), State: sanitizeReason(status.State),
			Message: printable(status.Message, maxMessage), Lacks: status.Lacks[:min(len(status.Lacks), maxImages)],
		})
	}
	slices.SortFunc(sets, func(a, b v1alpha1.CopyStatus) int { return strings.Compare(a.Set, b.Set) })
	return sets
}

// statusPatch is a merge patch for a MemberClusterStatus. A nil field is left as it is, and a pointer to a nil slice clears the field.
type statusPatch struct {
	LastHeartbeat *metav1.Time           `json:"lastHeartbeat,omitempty"`
	Vitals        *v1alpha1.Vitals       `json:"vitals,omitempty"`
	Sets          *[]v1alpha1.CopyStatus `json:"sets,omitempty"`
	PushError     *string                `json:"pushError,omitempty"`
	Conditions    []metav1.Condition     `json:"conditions,omitempty"`
}

func (h *Hub) patchStatus(ctx context.Context, m *member, status statusPatch) error {
	text, err := json.Marshal(map[string]statusPatch{"status": status})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	// With a metadata-only target, the API server does not send the whole object back.
	target := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: v1alpha1.APIVersion, Kind: "MemberCluster"}}
	target.Name = m.Name
	return h.Live.Status().Patch(ctx, target, client.RawPatch(types.MergePatchType, text))
}

func (s *server) receiveReport(ctx context.Context, c *call, report link.Report) (struct{}, error) {
	// The rate grows with the fleet, so that every member's heartbeat is written in time.
	members := float64(len(s.hub.plan.Load().members))
	s.writes.SetLimit(max(minWriteRate, rate.Limit(members/min(s.hub.Heartbeat, 10*time.Second).Seconds())))
	if err := cmp.Or(c.limits.reports.Wait(ctx), s.writes.Wait(ctx)); err != nil {
		return struct{}{}, err
	}
	patch := statusPatch{LastHeartbeat: new(metav1.Now()), Vitals: new(sanitizeVitals(report.Vitals))}
	if c.member.mode() == v1alpha1.ModePull {
		patch.Sets = new(sanitizeSets(report.Sets, c.member))
	}
	return struct{}{}, s.hub.patchStatus(ctx, c.member, patch)
}
