package membership

import "time"

const (
	// A list of more than smallList members publishes what gossip brings at most once in publishInterval,
	// because each reader's work for a new view grows with the list.
	smallList       = 64
	publishInterval = 200 * time.Millisecond
)

// Changes is what has happened to a list since TakeChanges was last called. mesh.View describes the other fields.
type Changes struct {
	// Members are those that are new or have changed, in no order. One that has been forgotten has only a name.
	Members               []Member
	Shared                Capabilities
	Epoch, PlacementEpoch uint64
	// Outdated is closed when it is time to take the next changes.
	Outdated <-chan struct{}
}

// publisher collects the changes of a List, under the List's lock.
type publisher struct {
	names    map[string]struct{} // of the members that have changed
	takenAt  time.Time
	outdated chan struct{}
	isClosed bool
	timer    *time.Timer // not nil while changes are held back
}

// TakeChanges returns each change once, so a list has one reader.
func (l *List) TakeChanges() Changes {
	l.mu.Lock()
	defer l.mu.Unlock()
	p := &l.publisher
	members := make([]Member, 0, len(p.names))
	for name := range p.names {
		m := l.members[name]
		m.Name = name
		members = append(members, m)
	}
	p.names = map[string]struct{}{}
	p.takenAt = time.Now()
	if p.isClosed {
		p.outdated = make(chan struct{})
		p.isClosed = false
	}
	return Changes{Members: members, Shared: l.shared, Epoch: l.epoch, PlacementEpoch: l.placementEpoch, Outdated: p.outdated}
}

// publish tells the reader that there are changes. The caller holds mu.
func (l *List) publish() {
	p := &l.publisher
	p.stopTimer()
	if !p.isClosed {
		close(p.outdated)
		p.isClosed = true
	}
}

// publishSoon is publish, but may wait for more changes. The caller holds mu.
func (l *List) publishSoon() {
	p := &l.publisher
	if p.isClosed || p.timer != nil {
		return
	}
	wait := publishInterval - time.Since(p.takenAt)
	if len(l.members) <= smallList || wait <= 0 || l.closed {
		l.publish()
		return
	}
	p.timer = time.AfterFunc(wait, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.publish()
	})
}

func (p *publisher) stopTimer() {
	if p.timer != nil {
		p.timer.Stop()
		p.timer = nil
	}
}
