package hub

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fleet/placement"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// plan says which member may have which sets, at one moment. It is immutable, and shares memory with the cache.
type plan struct {
	members map[string]*member
	// clusters are the accepted members, by name.
	clusters []*placement.Cluster
	// outdated is closed once there is a newer plan.
	outdated chan struct{}
}

type member struct {
	*v1alpha1.MemberCluster
	// ready is the member's Ready condition, without a transition time.
	ready metav1.Condition
	// cluster is nil, and sets is empty, unless the member is accepted.
	cluster  *placement.Cluster
	sets     []placedSet
	revision string
}

type placedSet struct {
	*placement.Variant
	set *v1alpha1.ImageSet
}

func (h *Hub) newPlan(ctx context.Context, old *plan, now time.Time) (*plan, error) {
	var members v1alpha1.MemberClusterList
	if err := h.Cache.List(ctx, &members, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	slices.SortFunc(members.Items, func(a, b v1alpha1.MemberCluster) int { return strings.Compare(a.Name, b.Name) })
	p := &plan{members: map[string]*member{}, outdated: make(chan struct{})}
	for i := range members.Items {
		m := h.newMember(&members.Items[i], old, now)
		p.members[m.Name] = m
		if m.cluster != nil {
			p.clusters = append(p.clusters, m.cluster)
		}
	}
	for _, namespace := range slices.Compact(slices.Sorted(slices.Values(h.Namespaces))) {
		var sets v1alpha1.ImageSetList
		if err := h.Cache.List(ctx, &sets, client.InNamespace(namespace), client.UnsafeDisableDeepCopy); err != nil {
			return nil, err
		}
		slices.SortFunc(sets.Items, func(a, b v1alpha1.ImageSet) int { return strings.Compare(a.Name, b.Name) })
		for i := range sets.Items {
			if set := &sets.Items[i]; set.Spec.Placement != nil && set.DeletionTimestamp == nil {
				h.assign(p, set)
			}
		}
	}
	for _, m := range p.members {
		text := fmt.Append(nil, m.UID, m.mode(), h.Heartbeat)
		for _, placed := range m.sets {
			text = append(text, "\n"+placed.Key()+" "+placed.Revision...)
		}
		m.revision = fmt.Sprintf("%.12x", sha256.Sum256(text))
	}
	return p, nil
}

// assign gives a set to the members that the leader has chosen in its status, as long as they still match its selector.
func (h *Hub) assign(p *plan, set *v1alpha1.ImageSet) {
	give := func(m *member, variant *placement.Variant) { m.sets = append(m.sets, placedSet{variant, set}) }
	rule, err := placement.Compile(set, h.Settings.Get().Policy)
	if meta.FindStatusCondition(set.Status.Conditions, v1alpha1.ConditionPlaced) == nil {
		// The leader has not chosen yet. The set may just have been recreated from Git or a backup, so no member may delete its copy.
		for _, cluster := range p.clusters {
			if err == nil && rule.Matches(cluster) {
				give(p.members[cluster.Name], placement.Unchanged(set))
			}
		}
		return
	}
	for _, chosen := range set.Status.Clusters {
		switch m := p.members[chosen.Name]; {
		case m == nil || m.cluster == nil:
		case err != nil:
			give(m, placement.Unchanged(set))
		case rule.Matches(m.cluster):
			give(m, rule.For(m.cluster))
		}
	}
}

func (m *member) mode() v1alpha1.Mode { return cmp.Or(m.Spec.Mode, v1alpha1.ModePull) }

func (h *Hub) newMember(object *v1alpha1.MemberCluster, old *plan, now time.Time) *member {
	m := &member{MemberCluster: object}
	m.ready = h.readiness(m, now)
	if !m.Spec.Accepted || m.Spec.Key == "" || m.DeletionTimestamp != nil {
		return m
	}
	m.cluster = &placement.Cluster{
		Name: m.Name, Labels: labels.Merge(m.Labels, labels.Set{v1alpha1.ClusterLabel: m.Name}), FreeBytes: m.Status.Vitals.FreeBytes,
	}
	if m.ready.Status != metav1.ConditionTrue {
		m.cluster.Unavailable = m.ready.Message
		return m
	}
	// If the object has not changed, reuse the last plan's index of its copies, which is costly to build for a large fleet.
	if old != nil {
		was := old.members[m.Name]
		if was != nil && was.ResourceVersion == m.ResourceVersion && was.cluster != nil && was.cluster.Copies != nil {
			m.cluster.Copies = was.cluster.Copies
			return m
		}
	}
	m.cluster.Copies = make(map[string]v1alpha1.CopyStatus, len(m.Status.Sets))
	for _, status := range m.Status.Sets {
		m.cluster.Copies[status.Set] = status
	}
	return m
}

func (h *Hub) readiness(m *member, now time.Time) metav1.Condition {
	condition := func(status metav1.ConditionStatus, reason, format string, args ...any) metav1.Condition {
		return metav1.Condition{
			Type: v1alpha1.ConditionReady, Status: status, Reason: reason, Message: fmt.Sprintf(format, args...),
			ObservedGeneration: m.Generation,
		}
	}
	heard := m.Status.LastHeartbeat
	switch {
	case m.Spec.Key == "":
		return condition(metav1.ConditionFalse, "NotJoined",
			"No cluster has joined under this name. Make its token with kuik-controller fleet token --cluster %s.", m.Name)
	case !m.Spec.Accepted || m.DeletionTimestamp != nil:
		return condition(metav1.ConditionFalse, "NotAccepted",
			"It gets nothing until spec.accepted is true. Check its labels and its key first.")
	case heard == nil:
		return condition(metav1.ConditionUnknown, "NotHeardYet", "The member has not reported since it was accepted.")
	// The extra second allows for the stored time being rounded down.
	case now.Sub(heard.Time) > missedHeartbeats*h.Heartbeat+time.Second:
		return condition(metav1.ConditionUnknown, string(api.CodeMemberSilent),
			"The member has been silent since %s.", heard.UTC().Format(time.RFC3339))
	case m.Status.Vitals.Mode != m.mode():
		return condition(metav1.ConditionFalse, string(api.CodePushFailed),
			"The mode is %s here and %s in the member's fleet.member.mode. Make them agree.", m.mode(), m.Status.Vitals.Mode)
	case m.mode() == v1alpha1.ModePush && m.Status.PushError != "":
		return condition(metav1.ConditionFalse, string(api.CodePushFailed), "The hub cannot push: %s.", m.Status.PushError)
	}
	return condition(metav1.ConditionTrue, v1alpha1.ConditionReady, "The member is accepted, and reports.")
}

// sameClusterState reports whether two plans would give sets the same status.
// It ignores free space, which changes all the time and never moves a set that is placed.
func sameClusterState(a, b []*placement.Cluster) bool {
	return slices.EqualFunc(a, b, func(x, y *placement.Cluster) bool {
		return x.Unavailable == y.Unavailable && maps.Equal(x.Labels, y.Labels) && reflect.DeepEqual(x.Copies, y.Copies)
	})
}

func (h *Hub) orders(m *member) link.Orders {
	orders := link.Orders{Revision: m.revision, Heartbeat: h.Heartbeat, Mode: m.mode()}
	for _, placed := range m.sets {
		orders.Sets = append(orders.Sets, placed.Assignment)
	}
	return orders
}

// entry is one image of one set that is placed on a member.
type entry struct {
	placement.Image
	set *v1alpha1.ImageSet
}

// entries returns the member's entries that have the repository and digest of name, which is as the member spells it.
func (m *member) entries(name ref.Image) (found []entry) {
	for _, placed := range m.sets {
		for _, image := range placed.Images {
			if image.OnMember.Digest == name.Digest && image.OnMember.Repository == name.Repository {
				found = append(found, entry{image, placed.set})
			}
		}
	}
	return found
}
