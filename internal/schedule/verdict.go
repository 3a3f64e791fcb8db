package schedule

import "slices"

// judgeTrial keeps the added sources if the peer's throughput has risen. Otherwise they end with their present pieces.
func (d *Download) judgeTrial() {
	t := &d.trials
	running := t.running
	if !slices.ContainsFunc(running.added, func(s *source) bool { return slices.Contains(d.others, s) }) {
		d.endTrial()
		return
	}
	if !d.measureTrial() {
		return
	}
	if running.speedup == addUpstream && running.gained() && !d.repeatBaseline() {
		return
	}
	d.endTrial()
	switch {
	case !running.gained():
		d.trialFailed(running)
	case running.speedup == addUpstream:
		t.meshRate = running.baseline
		t.upstreamAddedAt = d.now
		t.gainAt = d.now
		t.rate = 0 // the last measurement was without upstream, and is no baseline for a further trial
	}
}

func (t *trial) gained() bool {
	return t.rate >= minGain*t.baseline && (t.speedup != addUpstream || t.baseline < fastMesh)
}

// measureTrial reports whether the throughput with the added sources is known.
func (d *Download) measureTrial() bool {
	running := d.trials.running
	if running.rate > 0 {
		return true
	}
	// The measurement runs on if upstream's one piece ends sooner. A shorter one would take a burst for a gain.
	if !running.flowing || !d.due(d.trials.since.Add(measureFor)) {
		return false
	}
	d.measure()
	running.rate = max(d.trials.peerRate, 1)
	return true
}

// repeatBaseline measures the mesh alone again after upstream's piece, and reports whether that is done. A download
// also gets faster by itself, as its connection warms up or the machine gets less busy, and a wrong verdict costs upstream traffic.
func (d *Download) repeatBaseline() bool {
	running := d.trials.running
	if running.added[0].transfer != nil {
		return false
	}
	if !running.repeating {
		running.repeating = true
		d.beginMeasurement()
	}
	if !d.due(d.trials.since.Add(measureFor)) {
		return false
	}
	d.measure()
	running.baseline = max(running.baseline, d.trials.peerRate)
	return true
}

func (d *Download) trialFailed(failed *trial) {
	t := &d.trials
	for _, s := range failed.added {
		s.retired = true
	}
	t.failedAt = max(t.failedAt, failed.baseline)
	t.keptUpAt = d.now
	if failed.speedup != moreConnections || !d.peer.endedAt.After(failed.baselineSince) {
		t.exhausted[failed.speedup] = true
		d.peer.recordLimit(d.limitKey(failed.speedup), limit{at: d.now, rate: failed.baseline})
	}
}

// retireUselessUpstream stops using upstream beside holders once the throughput has fallen back to what they gave alone,
// or the parent has become fast.
func (d *Download) retireUselessUpstream() {
	t := &d.trials
	if t.meshRate == 0 {
		return
	}
	if t.peerRate >= minGain*t.meshRate && d.primary.rate < fastMesh {
		t.gainAt = d.now
	}
	if d.now.Sub(t.gainAt) < 2*measureFor {
		d.due(d.now.Add(measureFor))
		return
	}
	added := slices.DeleteFunc(slices.Clone(d.others), func(s *source) bool { return s.role != extra || s.isPeer() })
	d.trialFailed(&trial{speedup: addUpstream, added: added, baseline: t.meshRate})
	t.meshRate = 0
}

// retryAfterSlowdown forgets the failed trials once the sources have become much slower than they were then.
func (d *Download) retryAfterSlowdown() {
	t := &d.trials
	if t.peerRate*slowdownFactor >= t.failedAt {
		t.keptUpAt = d.now
	} else if d.now.Sub(t.keptUpAt) >= slowdownFor {
		t.failedAt = 0
		t.exhausted = [speedups]bool{}
		t.tried = nil
	}
}
