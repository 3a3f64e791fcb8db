package hub

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/bootstrap"
)

const (
	maxConnections = 4096
	// maxCalls is how many calls one member may have under way, so that it cannot use up the connections of the others.
	maxCalls       = 48
	maxRequestSize = 1 << 20
	maxJoinSize    = 32 << 10
	// stallTimeout ends a call whose other side has stopped reading.
	stallTimeout = time.Minute
)

// server answers members in one controller pod.
type server struct {
	hub      *Hub
	identity *link.Identity
	joins    *rate.Limiter
	// writes limits the rate of the reports of all members together.
	writes *rate.Limiter

	mu     sync.Mutex
	limits map[types.UID]*memberLimits
}

// memberLimits bounds the load from one member.
type memberLimits struct {
	calls int
	// Each answer with orders has all of the member's sets, so a burst of changes is sent as one answer a second.
	orders, reports *rate.Limiter
}

// call is a request from an accepted member.
type call struct {
	caller link.Caller
	member *member
	limits *memberLimits
}

// memberHandler answers a call. Its context ends as soon as the member is no longer accepted.
type memberHandler[Request any] func(context.Context, *call, Request, http.ResponseWriter) error

// Serve answers members until ctx ends. Every controller pod runs it.
func (h *Hub) Serve(ctx context.Context, listener net.Listener) error {
	defer listener.Close()
	identity := bootstrap.AwaitIdentity(ctx, h.Live, keySecret(h.Release), "hub", h.Log)
	if identity == nil || h.current(ctx) == nil {
		return nil
	}
	s := &server{hub: h, identity: identity, joins: rate.NewLimiter(20, 200), writes: rate.NewLimiter(minWriteRate, writeBurst)}
	routes := http.NewServeMux()
	routes.HandleFunc("POST "+link.JoinPath, s.serveJoin)
	routes.Handle("POST "+link.OrdersPath, forMembers(s, withReply(s.awaitOrders)))
	routes.Handle("POST "+link.ReportPath, forMembers(s, withReply(s.receiveReport)))
	routes.Handle("POST "+link.ImagePath, forMembers(s, withReply(s.describeImage)))
	routes.Handle("POST "+link.PartPath, forMembers(s, s.sendPart))
	var http1 http.Protocols // with HTTP/2, a report could wait behind a layer on the same connection
	http1.SetHTTP1(true)
	web := &http.Server{
		Handler: routes, TLSConfig: identity.ServerTLS(), Protocols: &http1, BaseContext: func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: 10 * time.Second, ReadTimeout: callTimeout, IdleTimeout: time.Minute, MaxHeaderBytes: 16 << 10,
		// A load balancer's health checks show up as failed handshakes, so those are logged only at debug level.
		ErrorLog: slog.NewLogLogger(h.Log.Handler(), slog.LevelDebug),
	}
	stop := context.AfterFunc(ctx, func() { _ = web.Close() })
	defer stop()
	if err := web.ServeTLS(netutil.LimitListener(listener, maxConnections), "", ""); ctx.Err() == nil {
		return fmt.Errorf("serving members: %w", err)
	}
	return nil
}

func refuse(status int, format string, args ...any) error {
	return &link.Refusal{Status: status, Message: fmt.Sprintf(format, args...)}
}

func decode[Request any](w http.ResponseWriter, r *http.Request, limit int64) (request Request, _ error) {
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, limit)).Decode(&request); err != nil {
		return request, refuse(http.StatusBadRequest,
			"the request is not the JSON that %s takes, or is larger than %d bytes", r.URL.Path, limit)
	}
	// The request is read, so lift ReadTimeout, which would otherwise cancel a long poll or a transfer.
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{})
	return request, nil
}

func reply[Reply any](w http.ResponseWriter, status int, body Reply) {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(stallTimeout))
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // it fails only if the connection has, which the member notices
}

func fail(w http.ResponseWriter, err error) {
	refusal, known := errors.AsType[*link.Refusal](err)
	if !known {
		refusal = &link.Refusal{Status: http.StatusBadGateway, Message: "on the hub: " + err.Error()}
	}
	if refusal.Status == http.StatusUnauthorized {
		w.Header().Set("Connection", "close") // a caller that is no member must not keep one of the limited connections
	}
	reply(w, refusal.Status, refusal)
}

// authorize returns the caller's member if it is accepted.
// A name that is free gets the same error as a name with another key, so that a caller cannot find out which members exist.
func (p *plan) authorize(caller link.Caller) (*member, error) {
	m := p.members[caller.Name]
	if m == nil || m.Spec.Key != caller.Key {
		return nil, refuse(http.StatusUnauthorized, "the hub has no member %.63q with this cluster's key", caller.Name)
	}
	if m.cluster == nil {
		return nil, refuse(http.StatusForbidden, "the hub's operator has not accepted the MemberCluster %s", m.Name)
	}
	return m, nil
}

// whileAllowed returns a context that ends once check fails for the current plan, with that error as its cause.
func (h *Hub) whileAllowed(ctx context.Context, check func(*plan) error) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		h.onEachPlan(ctx, func(p *plan) {
			if err := check(p); err != nil {
				cancel(err)
			}
		})
	})
	return ctx, func() {
		cancel(nil)
		watching.Wait()
	}
}

// forMembers authorizes the caller, applies its limit on calls, and decodes the request before it calls handle.
func forMembers[Request any](s *server, handle memberHandler[Request]) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		caller := link.CallerOf(r.TLS)
		m, err := s.hub.plan.Load().authorize(caller)
		if err != nil {
			fail(w, err)
			return
		}
		limits := s.beginCall(m)
		if limits == nil {
			fail(w, refuse(http.StatusTooManyRequests, "a member may have %d calls under way", maxCalls))
			return
		}
		defer s.endCall(limits)
		ctx, done := s.hub.whileAllowed(r.Context(), func(p *plan) error {
			_, err := p.authorize(caller)
			return err
		})
		defer done()
		request, err := decode[Request](w, r, maxRequestSize)
		if err == nil {
			err = handle(ctx, &call{caller, m, limits}, request, w)
		}
		if err != nil {
			fail(w, cmp.Or(context.Cause(ctx), err)) // if the member was revoked meanwhile, that is the real reason
		}
	}
}

// withReply makes a handler of a function whose result is sent as JSON.
func withReply[Request, Reply any](answer func(context.Context, *call, Request) (Reply, error)) memberHandler[Request] {
	return func(ctx context.Context, c *call, request Request, w http.ResponseWriter) error {
		body, err := answer(ctx, c, request)
		if err == nil {
			reply(w, http.StatusOK, body)
		}
		return err
	}
}

// beginCall counts a call and returns the member's limits, or nil if it already has maxCalls under way.
func (s *server) beginCall(m *member) *memberLimits {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.limits[m.UID] == nil {
		// Adding a member is also when the limits of deleted members are dropped.
		kept := map[types.UID]*memberLimits{m.UID: {orders: rate.NewLimiter(1, 2), reports: rate.NewLimiter(2, 4)}}
		for _, other := range s.hub.plan.Load().members {
			if known := s.limits[other.UID]; known != nil {
				kept[other.UID] = known
			}
		}
		s.limits = kept
	}
	limits := s.limits[m.UID]
	if limits.calls >= maxCalls {
		return nil
	}
	limits.calls++
	return limits
}

func (s *server) endCall(limits *memberLimits) {
	s.mu.Lock()
	defer s.mu.Unlock()
	limits.calls--
}

// awaitOrders is the long poll of link.Client.Orders.
func (s *server) awaitOrders(ctx context.Context, c *call, request link.OrdersRequest) (link.Orders, error) {
	timeout := time.After(s.hub.Heartbeat)
	if err := c.limits.orders.Wait(ctx); err != nil {
		return link.Orders{}, err
	}
	for {
		p := s.hub.plan.Load()
		m, err := p.authorize(c.caller)
		if err != nil {
			return link.Orders{}, err
		}
		if m.revision != request.After {
			orders := s.hub.orders(m)
			if orders.Mode != v1alpha1.ModePull {
				orders.Sets = nil // in push mode the hub writes them itself
			}
			return orders, nil
		}
		select {
		case <-p.outdated:
		case <-timeout:
			return link.Orders{Revision: request.After}, nil
		case <-ctx.Done():
			return link.Orders{}, ctx.Err()
		}
	}
}
