package member

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const (
	// warnInterval is how often the Event about a lasting problem is repeated, so that it does not expire.
	warnInterval = 30 * time.Minute
	// outageGrace is how long the hub may be unreachable before that raises an Event.
	outageGrace = 30 * time.Second

	tokenEntry = "token"
	// hubEntry, in the Secret with the member's key, stores the hub's fingerprint, so that the token can be deleted after joining.
	hubEntry = "hub"
)

// session is the state of the goroutine that joins the hub and polls it for orders.
type session struct {
	member           *Member
	identity         *link.Identity
	markConnectTried func()
	fingerprint      string

	answeredAt time.Time
	// warning identifies the last problem that raised an Event.
	warning  string
	warnedAt time.Time
	// refusal is the hub's answer to refusedToken, which is not sent again for a minute.
	refusal      error
	refusedToken link.Token
	refusedAt    time.Time
}

// tokenError means that the join token is missing, damaged or refused. The operator has to supply another.
type tokenError struct{ error }

// run follows the hub's orders until something fails. answered is whether the hub sent any.
func (s *session) run(ctx context.Context) (answered bool, _ error) {
	token, tokenErr, err := s.connect(ctx)
	s.markConnectTried()
	if err != nil {
		return false, err
	}
	for last := (link.Orders{}); ; answered = true {
		orders, err := s.member.hub.Load().Orders(ctx, last)
		status := link.StatusOf(err)
		if status == http.StatusUnauthorized || status == http.StatusForbidden {
			s.member.setOrders(nil)
		}
		switch {
		case status == http.StatusUnauthorized && tokenErr != nil:
			return answered, tokenError{fmt.Errorf("%w, and %w", err, tokenErr)}
		case status == http.StatusUnauthorized:
			return answered, s.join(ctx, token)
		case err != nil:
			return answered, err
		case !answered:
			s.reportConnected(ctx)
		}
		s.answeredAt = time.Now()
		if orders.Revision != last.Revision {
			s.member.setOrders(&orders)
		}
		last = orders
	}
}

// connect reads the join token and creates the hub's client. tokenErr is no failure yet: a member that has joined needs no token.
// If the token has another hub's fingerprint than the stored one, the token wins, since the operator put it there.
func (s *session) connect(ctx context.Context) (token link.Token, tokenErr, _ error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	m := s.member
	var own, given corev1.Secret
	ownErr := m.deps.Live.Get(ctx, m.secret("member"), &own)
	givenErr := m.deps.Live.Get(ctx, m.secret("token"), &given)
	if err := cmp.Or(client.IgnoreNotFound(ownErr), client.IgnoreNotFound(givenErr)); err != nil {
		return token, nil, err
	}
	token, tokenErr = link.ParseToken(string(given.Data[tokenEntry]))
	if len(given.Data[tokenEntry]) == 0 {
		tokenErr = fmt.Errorf("there is no join token in fleet.member.token, or under the key %s of the Secret %s",
			tokenEntry, m.secret("token"))
	}
	fingerprint := cmp.Or(token.Hub, string(own.Data[hubEntry]), s.fingerprint)
	if fingerprint == "" {
		return token, nil, tokenError{tokenErr}
	}
	if own.Data != nil && string(own.Data[hubEntry]) != fingerprint {
		own.Data[hubEntry] = []byte(fingerprint)
		if err := m.deps.Live.Update(ctx, &own); err != nil {
			return token, nil, err
		}
	}
	if fingerprint != s.fingerprint {
		s.fingerprint = fingerprint
		old := m.hub.Swap(link.NewClient(m.options.Hub, fingerprint, s.identity))
		if old != nil {
			old.Close()
		}
	}
	return token, tokenErr, nil
}

// errJustJoined ends a run after a successful join, so that the next run asks for orders.
var errJustJoined = errors.New("it has joined")

func (s *session) join(ctx context.Context, token link.Token) error {
	if token == s.refusedToken && time.Since(s.refusedAt) < time.Minute {
		return s.refusal
	}
	m := s.member
	err := m.hub.Load().Join(ctx, link.Application{Token: token.Text(), Labels: m.options.Labels, Mode: m.options.Mode})
	if link.StatusOf(err) == http.StatusUnprocessableEntity {
		s.refusal = tokenError{fmt.Errorf("this cluster is not a member, and the hub refuses it: %w", err)}
		s.refusedToken = token
		s.refusedAt = time.Now()
		return s.refusal
	}
	return cmp.Or(err, errJustJoined)
}

// reportConnected raises an Event the first time that the hub answers, and when it answers again after a warning.
func (s *session) reportConnected(ctx context.Context) {
	if options := s.member.options; s.answeredAt.IsZero() || s.warning != "" {
		options.Log.Info("following the hub", "hub", options.Hub)
		message := fmt.Sprintf("The hub at %s has accepted this cluster as %s.", options.Hub, options.Name)
		s.member.event(ctx, corev1.EventTypeNormal, "FollowingHub", message)
	}
	s.warning = ""
}

// warn raises an Event when the kind of problem changes, and once in every warnInterval while it lasts.
func (s *session) warn(ctx context.Context, err error) {
	code := api.CodeHubUnavailable
	kind := fmt.Sprint(link.StatusOf(err))
	if _, refused := errors.AsType[tokenError](err); refused {
		code = api.CodeJoinRefused
		kind = err.Error()
	} else if errors.Is(err, errJustJoined) || link.StatusOf(err) != http.StatusForbidden && time.Since(s.answeredAt) < outageGrace {
		return
	}
	if kind != s.warning || time.Since(s.warnedAt) > warnInterval {
		s.warning = kind
		s.warnedAt = time.Now()
		s.member.options.Log.Warn("not following the hub", "problem", code, "error", err)
		s.member.event(ctx, corev1.EventTypeWarning, string(code), fmt.Sprintf("Not following the hub: %.700s. %s", err, code.Kind().Cure))
	}
}
