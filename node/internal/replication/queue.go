package replication

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/internal/planner"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
)

const (
	// maxJobs bounds the queue. An image that finds it full is queued again by a later pass.
	maxJobs = 4096
	// With this many jobs waiting, offers are answered with busy. The lower limit for rebalancing leaves room for repairs.
	maxOffered, maxRebalancing = 512, 128
	// Jobs that may have to go upstream take at most this many workers, in all and for one
	// registry, so that a slow registry blocks neither repairs nor other registries.
	maxUpstreamJobs, maxJobsPerRegistry = 4, 3

	firstRetry = 500 * time.Millisecond
	maxRetry   = 2 * time.Minute
)

// task says why an image is to be completed on this peer.
type task struct {
	// credentials are those of the caller who pulled it. They stay in memory until the image is complete or the registry rejects them.
	credentials []registries.Credential
	// awaited is set when a person or the controller waits for the result.
	awaited bool
	// offered is set when another peer asked. That peer retries, so this one does not. The other fields come from its offer.
	offered  bool
	replicas int
	displace bool
	bytes    int64
}

type job struct {
	id     record.ImageID
	task   task
	queued time.Time

	running bool
	// renewed is set if a pull brought credentials since the job last started.
	renewed   bool
	failures  int
	err       error
	retries   backoff.ExponentialBackOff
	notBefore time.Time
}

func (j *job) registry() string {
	registry, _, _ := strings.Cut(j.id.Repo, "/")
	return registry
}

func (j *job) isUrgent() bool { return j.task.offered && planner.Urgent(j.task.replicas) }

func (j *job) comesBefore(other *job) bool {
	return cmp.Or(cmp.Compare(j.task.replicas, other.task.replicas), j.queued.Compare(other.queued)) < 0
}

// queue holds the images to complete, and hands out the scarcest first.
type queue struct {
	wake loop.Signal
	mu   sync.Mutex
	jobs map[record.ImageID]*job
}

func newQueue() *queue {
	return &queue{wake: loop.NewSignal(), jobs: map[record.ImageID]*job{}}
}

// add leaves a queued job as it is, unless a pull brings credentials, which are tried at once.
func (q *queue) add(id record.ImageID, t task) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch j := q.jobs[id]; {
	case j == nil && len(q.jobs) < maxJobs:
		retries := backoff.ExponentialBackOff{InitialInterval: firstRetry, Multiplier: 2, MaxInterval: maxRetry}
		q.jobs[id] = &job{id: id, task: t, queued: time.Now(), retries: retries}
	case j != nil && t.credentials != nil:
		j.task.credentials = t.credentials
		j.task.offered = false
		j.renewed = true
		j.notBefore = time.Time{}
	default:
		return
	}
	q.wake.Notify()
}

// reprioritize takes note of a repeated offer, whose image may have lost or gained replicas. It reports whether the image is queued.
func (q *queue) reprioritize(id record.ImageID, replicas int) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	j := q.jobs[id]
	if j != nil && j.task.offered && j.task.replicas != replicas {
		j.task.replicas = replicas
		q.wake.Notify()
	}
	return j != nil
}

// failure returns why the last try at an image failed, or nil.
func (q *queue) failure(id record.ImageID) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if j := q.jobs[id]; j != nil {
		return j.err
	}
	return nil
}

func (q *queue) isCrowded(forRebalancing bool) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	waiting := 0
	for _, j := range q.jobs {
		if j.err == nil {
			waiting++
		}
	}
	return len(q.jobs) >= maxJobs || waiting >= maxOffered || forRebalancing && waiting >= maxRebalancing
}

// reservedBytes is the space that accepted offers will take.
func (q *queue) reservedBytes() (total int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, j := range q.jobs {
		if j.err == nil {
			total += j.task.bytes
		}
	}
	return total
}

// next waits for a job that is due, marks it as running and returns a copy of it. It reports false when ctx ends.
func (q *queue) next(ctx context.Context) (job, bool) {
	for {
		j, wait := q.tryNext()
		if wait == 0 {
			q.wake.Notify() // there may be more for another worker
			return j, true
		}
		if !q.wake.Wait(ctx, wait) {
			return job{}, false
		}
	}
}

// tryNext returns a job, or how long to wait for one.
func (q *queue) tryNext() (_ job, wait time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	running := 0
	upstreamJobs := 0
	byRegistry := map[string]int{}
	for _, j := range q.jobs {
		if j.running {
			running++
		}
		if j.running && !j.task.offered {
			upstreamJobs++
			byRegistry[j.registry()]++
		}
	}
	var best *job
	now := time.Now()
	wait = time.Hour
	for id, j := range q.jobs {
		switch {
		case j.running:
		case running >= pacing.CopiesAtOnce && !j.isUrgent():
		case !j.task.offered && (upstreamJobs >= maxUpstreamJobs || byRegistry[j.registry()] >= maxJobsPerRegistry):
		case now.Before(j.notBefore):
			wait = min(wait, j.notBefore.Sub(now))
		case j.task.offered && j.err != nil:
			delete(q.jobs, id)
		case best == nil || j.comesBefore(best):
			best = j
		}
	}
	if best == nil {
		return job{}, wait
	}
	best.running = true
	best.renewed = false
	return *best, 0
}

func (q *queue) finish(id record.ImageID, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	j := q.jobs[id]
	j.running = false
	q.wake.Notify() // a worker may be waiting for fewer jobs to run
	j.err = err
	if err != nil {
		j.failures++
	}
	switch {
	case j.renewed: // it runs again at once: the pull may have added extras, or brought a better credential
	case err == nil:
		delete(q.jobs, id)
	case j.task.offered:
		// The job is not retried. It stays for this long only so that further offers are declined.
		j.notBefore = time.Now().Add(placement.RefusalLife(0))
	default:
		j.notBefore = time.Now().Add(j.retries.NextBackOff())
		if isRejection(err) {
			// Sending a rejected credential again can lock its account. The next pull brings a current one.
			j.task.credentials = nil
		}
	}
}
