// Package pins reads and changes pin sets.
//
// A pin set is replaced whole by a higher version, so two peers that changed one at the same time would lose one
// of the changes. Every change is therefore sent to one writer, which applies them in turn. Changes can still
// collide while peers disagree on which one is reachable, or when one goes through a peer of the first release.
package pins

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/statusport"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	maxPinsPerSet = 20_000
	// writeTimeout covers the writer's own calls, its disk, and the changes ahead in its queue.
	writeTimeout = 20 * time.Second
)

// Records is what a Service needs of the metadata store.
type Records interface {
	RefreshPins(context.Context) bool
	RefreshPinsFrom(ctx context.Context, peer string) bool
	PinOwners() []string
	PinSet(owner string) *record.PinSet
	All(record.Kind) []record.Entry
	Receive(...record.Entry)
	Publish(context.Context, ...record.Entry)
	Save()
}

// Service is safe for concurrent use.
type Service struct {
	mesh    *mesh.Mesh
	records Records
	// writing is held while this peer applies a change.
	writing *semaphore.Weighted
}

// change edits one owner's set: Clear and Remove are applied first, then Add.
type change struct {
	Owner  string       `cbor:"1,keyasint"`
	Clear  bool         `cbor:"2,keyasint,omitempty"`
	Remove []record.Pin `cbor:"3,keyasint,omitempty"`
	Add    []record.Pin `cbor:"4,keyasint,omitempty"`
}

// changeReply has the resulting set, or the HTTP status and message of a refusal.
type changeReply struct {
	Set     *record.PinSet `cbor:"1,keyasint,omitempty"`
	Status  int            `cbor:"2,keyasint,omitempty"`
	Message string         `cbor:"3,keyasint,omitempty"`
}

var changeCall = mesh.Method[change, changeReply]{Name: "pins.change", Patience: writeTimeout}

// New registers the writer's call.
func New(m *mesh.Mesh, records Records) *Service {
	s := &Service{mesh: m, records: records, writing: semaphore.NewWeighted(1)}
	mesh.Handle(m, changeCall, s.handleChange)
	return s
}

// List returns the sets that have pins.
func (s *Service) List(ctx context.Context) (api.PinSets, error) {
	s.records.RefreshPins(ctx)
	all := api.PinSets{Sets: []api.PinSet{}}
	for _, e := range s.records.All(record.KindPins) {
		if len(e.Pins.Pins) > 0 {
			all.Sets = append(all.Sets, toAPI(e.Pins))
		}
	}
	slices.SortFunc(all.Sets, func(a, b api.PinSet) int { return cmp.Compare(a.Owner, b.Owner) })
	return all, nil
}

// Replace sets all of an owner's pins.
func (s *Service) Replace(ctx context.Context, request api.PinSet) (api.PinSet, error) {
	added, err := fromAPI(request.Owner, request.Pins)
	if err != nil {
		return api.PinSet{}, err
	}
	return s.submit(ctx, change{Owner: request.Owner, Clear: true, Add: added})
}

// Change removes and adds some of an owner's pins.
func (s *Service) Change(ctx context.Context, request api.PinChange) (api.PinSet, error) {
	var names []api.Pin
	for _, image := range request.Remove {
		names = append(names, api.Pin{Image: image})
	}
	removed, removeErr := fromAPI(request.Owner, names)
	added, addErr := fromAPI(request.Owner, request.Add)
	if err := cmp.Or(removeErr, addErr); err != nil {
		return api.PinSet{}, err
	}
	return s.submit(ctx, change{Owner: request.Owner, Remove: removed, Add: added})
}

func errNoQuorum() error {
	return statusport.Errorf(http.StatusServiceUnavailable,
		"most of the peers that keep the pins do not answer; try again, or through another peer")
}

func (s *Service) submit(ctx context.Context, c change) (api.PinSet, error) {
	// This finds out, within a second, if the writer has stopped answering. Only then are the other shard owners called.
	writer := s.writer(c.Owner)
	writerAnswers := writer != s.mesh.Name() && s.records.RefreshPinsFrom(ctx, writer)
	if !writerAnswers && !s.records.RefreshPins(ctx) {
		return api.PinSet{}, errNoQuorum()
	}
	reply, err := mesh.Call(ctx, s.mesh, s.writer(c.Owner), changeCall, c)
	if err != nil {
		return api.PinSet{}, statusport.Errorf(http.StatusServiceUnavailable, "%v; try again", err)
	}
	if reply.Set == nil {
		return api.PinSet{}, &api.Error{Status: reply.Status, Message: reply.Message}
	}
	if hasRecord := reply.Set.Time != 0; hasRecord {
		s.records.Receive(record.Entry{Pins: reply.Set})
		s.records.Save()
	}
	return toAPI(reply.Set), nil
}

// writer returns the shard owner that applies an owner's changes, or this peer if none can.
func (s *Service) writer(owner string) string {
	view := s.mesh.View()
	for _, name := range rank.Order(owner, s.records.PinOwners()) {
		if member := view.Member(name); member.Responsive() && member.Capabilities.Has(capability.PinWriter) {
			return name
		}
	}
	return s.mesh.Name()
}

func (s *Service) handleChange(ctx context.Context, _ mesh.Member, c change) (changeReply, error) {
	set, err := s.apply(ctx, c)
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		return changeReply{Status: refusal.Status, Message: refusal.Message}, nil
	}
	return changeReply{Set: set}, err
}

func (s *Service) apply(ctx context.Context, c change) (*record.PinSet, error) {
	if err := s.writing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.writing.Release(1)
	// A version read from a minority could be an old one, and the write would then be lost unnoticed.
	if !s.records.RefreshPins(ctx) {
		return nil, errNoQuorum()
	}
	old := s.records.PinSet(c.Owner)
	pins, err := c.applyTo(old.Pins)
	if err != nil || slices.Equal(old.Pins, pins) {
		return old, err
	}
	set := &record.PinSet{Owner: c.Owner, Version: old.Version + 1, Time: record.TimestampOf(time.Now()), Pins: pins}
	s.records.Publish(ctx, record.Entry{Pins: set})
	s.records.Save()
	return set, nil
}

func (c change) applyTo(old []record.Pin) ([]record.Pin, error) {
	if c.Clear {
		return c.Add, nil
	}
	byName := map[string]record.Pin{}
	for _, pin := range old {
		byName[pin.Name()] = pin
	}
	for _, pin := range c.Remove {
		if _, pinned := byName[pin.Name()]; !pinned {
			const cure = "see whose pins it has with: kuik-peer images -o json"
			return nil, statusport.Errorf(http.StatusNotFound, "%s has no pin on %s; %s", c.Owner, pin.Name(), cure)
		}
		delete(byName, pin.Name())
	}
	for _, pin := range c.Add {
		byName[pin.Name()] = pin
	}
	return slices.SortedFunc(maps.Values(byName), record.Pin.Compare), checkCount(len(byName))
}
