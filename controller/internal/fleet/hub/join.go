package hub

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/bootstrap"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const (
	tokenLabel = "kuik-mesh.io/join-token"
	termsEntry = "terms.json"
	// usedEntry names the cluster that has used the token.
	usedEntry = "used-by"
	// tokenRetention is how long an expired token's Secret stays, so that the hub can still say that the token has expired.
	tokenRetention = 24 * time.Hour
)

// Terms are what a join token allows.
type Terms struct {
	Expires time.Time `json:"expires"`
	// Cluster, if set, is the only name that it may join under.
	Cluster string `json:"cluster,omitempty"`
	// Labels win over those that the member asks for.
	Labels map[string]string `json:"labels,omitempty"`
}

func keySecret(release client.ObjectKey) client.ObjectKey {
	return client.ObjectKey{Namespace: release.Namespace, Name: release.Name + "-fleet-hub"}
}

func tokenSecret(release client.ObjectKey, token link.Token) *corev1.Secret {
	record := bootstrap.Generated(release.Namespace, release.Name+"-join-"+token.ID)
	record.Labels[tokenLabel] = "true"
	return record
}

// Issue makes a join token. The Secret that records its terms does not reveal it.
func Issue(ctx context.Context, cluster client.Client, release client.ObjectKey, terms Terms) (link.Token, error) {
	identity, err := bootstrap.ReadIdentity(ctx, cluster, keySecret(release), "hub")
	if apierrors.IsNotFound(err) {
		return link.Token{}, fmt.Errorf("this is no hub, as it has no Secret %s; check the context, --namespace and --name, "+
			"and that the controller runs with the chart's fleet.hub.enabled", keySecret(release))
	} else if err != nil {
		return link.Token{}, err
	}
	token := identity.NewToken()
	text, _ := json.Marshal(terms) // strings and times always encode
	record := tokenSecret(release, token)
	record.Data = map[string][]byte{termsEntry: text}
	return token, cluster.Create(ctx, record)
}

// termsOf reads a token's Secret. If that is damaged, it returns terms that expired long ago.
func termsOf(record *corev1.Secret) (terms Terms) {
	if json.Unmarshal(record.Data[termsEntry], &terms) != nil {
		return Terms{}
	}
	return terms
}

func (h *Hub) sweepTokens(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var records corev1.SecretList
	err := h.Live.List(ctx, &records, client.InNamespace(h.Release.Namespace), client.HasLabels{tokenLabel})
	for i := range records.Items {
		if time.Since(termsOf(&records.Items[i]).Expires) > tokenRetention {
			err = errors.Join(err, client.IgnoreNotFound(h.Live.Delete(ctx, &records.Items[i])))
		}
	}
	return err
}

func (s *server) serveJoin(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Connection", "close") // a caller that is not yet a member must not keep one of the limited connections
	application, err := decode[link.Application](w, r, maxJoinSize)
	if err == nil {
		ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
		defer cancel()
		err = s.join(ctx, link.CallerOf(r.TLS), application)
	}
	if err != nil {
		fail(w, err)
		return
	}
	reply(w, http.StatusOK, struct{}{})
}

func refuseJoin(format string, args ...any) error {
	return refuse(http.StatusUnprocessableEntity, format, args...)
}

func (s *server) join(ctx context.Context, caller link.Caller, application link.Application) error {
	token, err := link.ParseToken(application.Token)
	if err != nil || !s.identity.Issued(token) {
		return refuseJoin("this hub did not issue the join token")
	}
	if err := cmp.Or(link.CheckName(caller.Name), link.CheckLabels(application.Labels)); err != nil {
		return refuseJoin("%v", err)
	}
	if application.Mode != v1alpha1.ModePull && application.Mode != v1alpha1.ModePush {
		return refuseJoin("the mode %.40q is neither Pull nor Push", application.Mode)
	}
	if !s.joins.Allow() {
		return refuse(http.StatusTooManyRequests, "too many clusters are joining; try again")
	}
	existing := &v1alpha1.MemberCluster{}
	if err := s.hub.Live.Get(ctx, client.ObjectKey{Name: caller.Name}, existing); apierrors.IsNotFound(err) {
		existing = nil
	} else if err != nil {
		return err
	} else if existing.Spec.Key == caller.Key {
		return nil // it has joined already
	}
	record := tokenSecret(s.hub.Release, token)
	if err := s.hub.Live.Get(ctx, client.ObjectKeyFromObject(record), record); apierrors.IsNotFound(err) {
		return refuseJoin("the join token was withdrawn, or expired long ago")
	} else if err != nil {
		return err
	}
	if err := checkToken(record, caller, existing); err != nil {
		s.hub.Events.Eventf(record, nil, corev1.EventTypeWarning, string(api.CodeJoinRefused), "Join",
			"The cluster %s was refused: %v.", caller.Name, err)
		return err
	}
	return s.enrol(ctx, record, caller, application, existing)
}

// checkToken returns why the caller may not join with a token. existing is the MemberCluster of that name, or nil.
func checkToken(record *corev1.Secret, caller link.Caller, existing *v1alpha1.MemberCluster) error {
	switch terms := termsOf(record); {
	case len(record.Data[usedEntry]) > 0:
		return refuseJoin("the join token has already been used, and each works once")
	case time.Now().After(terms.Expires):
		return refuseJoin("the join token expired at %s", terms.Expires.UTC().Format(time.RFC3339))
	case terms.Cluster != "" && terms.Cluster != caller.Name:
		return refuseJoin("the join token is for the cluster %s, not %s", terms.Cluster, caller.Name)
	case existing != nil && existing.Spec.Key != "":
		return refuseJoin("the name %s is taken by another cluster; choose another, or delete that MemberCluster", caller.Name)
	// A MemberCluster that the operator created in advance may be accepted already, so only a token for that name may claim it.
	case existing != nil && terms.Cluster == "":
		return refuseJoin("the name %s is taken by a MemberCluster that waits for a token made with --cluster %[1]s", caller.Name)
	}
	return nil
}

// enrol marks the token as used, and then creates the MemberCluster or gives the existing one the caller's key.
func (s *server) enrol(
	ctx context.Context, record *corev1.Secret, caller link.Caller, application link.Application, existing *v1alpha1.MemberCluster,
) error {
	// If two clusters use the token at once, the API server lets only one of them make this update.
	record.Data[usedEntry] = []byte(caller.Name)
	if err := s.hub.Live.Update(ctx, record); err != nil {
		return err
	}
	var err error
	if existing != nil {
		// The operator has chosen its labels, so those in the application are ignored.
		existing.Labels = labels.Merge(termsOf(record).Labels, existing.Labels)
		existing.Spec.Key = caller.Key
		err = s.hub.Live.Update(ctx, existing)
	} else {
		existing = &v1alpha1.MemberCluster{
			ObjectMeta: metav1.ObjectMeta{Name: caller.Name, Labels: labels.Merge(application.Labels, termsOf(record).Labels)},
			Spec:       v1alpha1.MemberClusterSpec{Mode: application.Mode, Key: caller.Key},
		}
		err = s.hub.Live.Create(ctx, existing)
	}
	if err == nil {
		s.hub.Events.Eventf(existing, nil, corev1.EventTypeNormal, "Joined", "Join",
			"The cluster has joined, with the key %s.", caller.Key)
	} else if apierrors.ReasonForError(err) != metav1.StatusReasonUnknown && !apierrors.IsTimeout(err) && !apierrors.IsInternalError(err) {
		// The API server has definitely refused the write, so the token may be used again.
		delete(record.Data, usedEntry)
		err = errors.Join(err, s.hub.Live.Update(ctx, record))
	}
	return err
}
