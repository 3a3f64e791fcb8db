package repair

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
)

const (
	// maxJobs bounds the queue. An image that finds it full is queued at a later review.
	maxJobs = 4096
	// Offers are put off past these lengths, which leaves room for the more urgent.
	maxOffered, maxBalancing = 512, 128

	firstRetry = 500 * time.Millisecond
	lastRetry  = 2 * time.Minute
)

// request is why an image is to be completed.
type request struct {
	// logins are those of the caller who pulled it. They stay in memory until the image is complete or the registry rejects them.
	logins []origin.Login
	// offered is set when another peer asked. That peer retries, so we do not.
	offered bool
	// awaited is set when a person or the controller waits for the result.
	awaited  bool
	copies   int
	displace bool
	bytes    int64
}

type job struct {
	request
	id        inventory.ID
	queued    time.Time
	running   bool
	failures  int
	err       error
	notBefore time.Time
}

func (j *job) registry() string {
	registry, _, _ := strings.Cut(j.id.Repo, "/")
	return registry
}

// queue holds the images to complete, scarcest first.
type queue struct {
	wake chan struct{}
	mu   *sync.Mutex
	jobs map[inventory.ID]*job
}

func newQueue() queue {
	return queue{wake: make(chan struct{}, 1), mu: &sync.Mutex{}, jobs: map[inventory.ID]*job{}}
}

// add leaves a queued job as it is, unless a pull brings logins, which are worth a try at once.
func (q queue) add(id inventory.ID, r request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch j := q.jobs[id]; {
	case j == nil && len(q.jobs) < maxJobs:
		q.jobs[id] = &job{request: r, id: id, queued: time.Now()}
	case j != nil && r.logins != nil:
		j.logins, j.offered, j.notBefore = r.logins, false, time.Time{}
	default:
		return
	}
	signal(q.wake)
}

func (q queue) has(id inventory.ID) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.jobs[id] != nil
}

// failure is why the last try at an image failed, or nil.
func (q queue) failure(id inventory.ID) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if j := q.jobs[id]; j != nil {
		return j.err
	}
	return nil
}

func (q queue) crowded(forBalance bool) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	waiting := 0
	for _, j := range q.jobs {
		if j.err == nil {
			waiting++
		}
	}
	return len(q.jobs) >= maxJobs || waiting >= maxOffered || forBalance && waiting >= maxBalancing
}

// bytes is the space that accepted offers will take.
func (q queue) bytes() (total int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, j := range q.jobs {
		if j.err == nil {
			total += j.bytes
		}
	}
	return total
}

// take waits for a job that is due, and returns a copy of it.
func (q queue) take(ctx context.Context) (job, bool) {
	for {
		j, wait := q.due()
		if wait == 0 {
			signal(q.wake) // there may be more for another worker
			return j, true
		}
		select {
		case <-q.wake:
		case <-time.After(wait):
		case <-ctx.Done():
			return job{}, false
		}
	}
}

func (q queue) due() (_ job, wait time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	var best *job
	now, wait := time.Now(), time.Hour
	completing, byRegistry := 0, map[string]int{}
	for _, j := range q.jobs {
		if j.running && !j.offered {
			completing++
			byRegistry[j.registry()]++
		}
	}
	for id, j := range q.jobs {
		switch {
		case j.running || !j.offered && (completing >= maxCompleting || byRegistry[j.registry()] >= maxCompletingEach):
		case now.Before(j.notBefore):
			wait = min(wait, j.notBefore.Sub(now))
		case j.offered && j.err != nil:
			delete(q.jobs, id)
		case best == nil || j.copies < best.copies || j.copies == best.copies && j.queued.Before(best.queued):
			best = j
		}
	}
	if best == nil {
		return job{}, wait
	}
	// finish can tell by this whether new logins came meanwhile.
	best.running, best.notBefore = true, now
	return *best, 0
}

func (q queue) finish(id inventory.ID, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	j := q.jobs[id]
	if err == nil {
		delete(q.jobs, id)
		return
	}
	j.running = false
	j.err = err
	j.failures++
	if newLogins := j.notBefore.IsZero(); newLogins {
		return
	}
	if rejected(err) {
		// Sending a rejected credential again can lock its account. The next pull brings a current one.
		j.logins = nil
	}
	j.notBefore = time.Now().Add(j.retryDelay())
}

func (j *job) retryDelay() time.Duration {
	if j.offered {
		return placement.RefusalLife(0) // for so long, offers are declined
	}
	return min(firstRetry<<min(j.failures-1, 16), lastRetry)
}
