package shards

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const (
	// catchUpTime is how long a new peer may still lack the records of its shards.
	catchUpTime = time.Minute
	// detectionTime is how long gossip may take to declare a vanished peer dead.
	detectionTime = time.Minute
	peersAtOnce   = 32
)

var backoff = loop.Backoff{Initial: time.Second, Max: maxAge}

// state is the outcome of the last request to a peer. A higher one makes a better source.
type state int

const (
	unasked state = iota
	silent
	// unable is a peer of a release that does not report its shards.
	unable
	// isolated is a peer that sees fewer than half of the ready peers. It takes too many shards for its own, and misses holders.
	isolated
	catchingUp
	settled
)

// owner is one ready peer, and the shards that it last listed.
type owner struct {
	peer    peers.Peer
	state   state
	askedAt time.Time
	// setbacks counts the requests in a row that found it silent or isolated. failure is why it is silent.
	setbacks int
	failure  error
	// silentSince is when it last stopped answering. It is zero if it has never answered.
	silentSince time.Time
	meshSize    int
	// shards is by repository, and has no images.
	shards map[string]api.Shard
}

// isDue reports whether the peer's state calls for another request, whatever its shards.
func (o *owner) isDue(now time.Time) bool {
	switch o.state {
	case silent, isolated:
		return now.Sub(o.askedAt) >= backoff.Delay(o.setbacks-1)
	case catchingUp:
		return now.Sub(o.peer.Since) >= catchUpTime
	default:
		return o.state == unasked
	}
}

func (o *owner) answeredSince(since time.Time) bool {
	return o.state >= isolated && !o.askedAt.Before(since)
}

// betterFor reports whether to read a repository from this peer rather than from the other. Both must list it.
func (o *owner) betterFor(repository string, other *owner) bool {
	byAge := 0
	if o.state == catchingUp {
		byAge = o.peer.Since.Compare(other.peer.Since)
	}
	byRank := cmp.Compare(o.shards[repository].Rank, other.shards[repository].Rank)
	return cmp.Or(cmp.Compare(other.state, o.state), byAge, byRank, cmp.Compare(o.peer.Node, other.peer.Node)) < 0
}

// list asks the peer for the versions of its shards. ready is the number of ready peers.
func (o *owner) list(ctx context.Context, mesh Mesh, ready int) {
	o.askedAt = time.Now()
	reply, err := mesh.Shards(ctx, o.peer)
	if err != nil {
		o.fail(err)
		return
	}
	o.failure = nil
	o.meshSize = reply.Peers
	o.shards = make(map[string]api.Shard, len(reply.Shards))
	for _, shard := range reply.Shards {
		o.shards[shard.Repository] = shard
	}
	switch {
	case 2*reply.Peers < ready:
		o.state = isolated
		o.setbacks++
	case o.askedAt.Sub(o.peer.Since) < catchUpTime:
		o.state = catchingUp
		o.setbacks = 0
	default:
		o.state = settled
		o.setbacks = 0
	}
}

// read asks the peer for the images of repositories whose source it is.
func (o *owner) read(ctx context.Context, mesh Mesh, repositories []*repository, now time.Time) {
	var names []string
	for _, r := range repositories {
		names = append(names, r.name)
	}
	reply, err := mesh.Shards(ctx, o.peer, names...)
	if err != nil {
		o.fail(err)
		return
	}
	for _, r := range repositories {
		at := slices.IndexFunc(reply.Shards, func(shard api.Shard) bool { return shard.Repository == r.name })
		if at < 0 {
			delete(o.shards, r.name)
			continue
		}
		shard := reply.Shards[at]
		if r.version != "" {
			r.changedAt = now
		}
		r.version = shard.Version
		r.images = shard.Images
		shard.Images = nil
		o.shards[r.name] = shard
	}
}

// mayHaveVanished reports whether the peer has stopped answering so lately that the shard owners may still list it as a holder.
// If they go on doing so, only its status port is out of reach.
func (o *owner) mayHaveVanished(now time.Time) bool {
	return o.state == silent && now.Sub(o.silentSince) < detectionTime
}

func (o *owner) fail(err error) {
	if o.state >= isolated {
		o.silentSince = time.Now()
	}
	o.state = silent
	if refusal, refused := errors.AsType[*api.Error](err); refused && refusal.Status == http.StatusNotFound {
		o.state = unable
	}
	o.setbacks++
	o.failure = err
	o.shards = nil
}

// forEach calls ask for the owners, a few at a time and in order. It reports whether it got to all of them within the limit.
func forEach(ctx context.Context, limit time.Duration, owners []*owner, ask func(*owner)) bool {
	starting, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var asking sync.WaitGroup
	defer asking.Wait()
	slots := make(chan struct{}, peersAtOnce)
	for _, o := range owners {
		select {
		case slots <- struct{}{}:
		case <-starting.Done():
			return false
		}
		asking.Go(func() {
			ask(o)
			<-slots
		})
	}
	return true
}
