package imageset

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// The most lookups that run at once. A registry that hangs cannot use all of a namespace's, nor a namespace all of the cluster's.
const (
	perRegistry  = 3
	perNamespace = 8
	perCluster   = 32
)

var lookupBackoff = loop.Backoff{Initial: 15 * time.Second, Max: 5 * time.Minute}

// lookupRequest asks a peer to resolve a name to a digest and to fetch that image.
type lookupRequest struct {
	namespace   string
	image       ref.Image
	credentials []oci.Credential
	// holders are asked first, so that a tag that has not moved makes no new replica.
	holders []string
	// maxDelay caps the back-off after the last result.
	maxDelay time.Duration
	// hub, if set, must import the image first.
	hub HubImporter
}

// lookupResult is how a request ended.
type lookupResult struct {
	at     time.Time
	digest digest.Digest
	// problem is empty if the registry itself confirmed the digest.
	problem string
}

// lookup is the state of the requests for one image of one set. The resolver's lock guards it.
type lookup struct {
	last lookupResult
	// credentials is a hash of those that the last request used.
	credentials [sha256.Size]byte
	failures    int
	// cancel is set while a request is under way.
	cancel context.CancelFunc
}

// scope is what a limit on lookups applies to: one registry in one namespace, a whole namespace, or the cluster if both are empty.
type scope struct{ namespace, registry string }

// resolver runs lookups in the background, and queues a namespace when it has a result or may start another lookup.
type resolver struct {
	fetcher Fetcher
	queue   Queue

	workers sync.WaitGroup
	mu      sync.Mutex
	running map[scope]int
	// waiting has the namespaces with a lookup that a limit has held back.
	waiting map[string]bool
}

func newResolver(fetcher Fetcher, queue Queue) *resolver {
	return &resolver{fetcher: fetcher, queue: queue, running: map[scope]int{}, waiting: map[string]bool{}}
}

func (r *resolver) lastResult(l *lookup) lookupResult {
	r.mu.Lock()
	defer r.mu.Unlock()
	return l.last
}

func (r *resolver) cancel(lookups map[string]*lookup) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range lookups {
		if l.cancel != nil {
			l.cancel()
		}
	}
}

// start starts a request, unless one is under way or a limit is reached. If the lookup is backing off, it returns when that ends.
func (r *resolver) start(ctx context.Context, l *lookup, request lookupRequest) (due time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if l.cancel != nil {
		return time.Time{}
	}
	hash := sha256.New()
	for _, credential := range request.credentials {
		fmt.Fprintf(hash, "%q%q", credential.Username, credential.Password)
	}
	credentials := [sha256.Size]byte(hash.Sum(nil))
	due = l.last.at.Add(min(lookupBackoff.Delay(l.failures-1), request.maxDelay))
	// Changed credentials skip the back-off, so that a corrected secret is tried at once.
	if credentials == l.credentials && time.Now().Before(due) {
		return due
	}
	limits := map[scope]int{
		{request.namespace, request.image.Repository.Registry}: perRegistry, {namespace: request.namespace}: perNamespace, {}: perCluster,
	}
	for s, limit := range limits {
		if r.running[s] >= limit {
			r.waiting[request.namespace] = true
			return time.Time{}
		}
	}
	for s := range limits {
		r.running[s]++
	}
	ctx, l.cancel = context.WithCancel(ctx)
	l.credentials = credentials
	r.workers.Go(func() {
		result := r.resolve(ctx, request)
		r.finish(l, request.namespace, limits, result)
	})
	return time.Time{}
}

func (r *resolver) finish(l *lookup, namespace string, limits map[scope]int, result lookupResult) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for s := range limits {
		r.running[s]--
		if r.running[s] == 0 {
			delete(r.running, s)
		}
	}
	l.cancel()
	result.at = time.Now()
	*l = lookup{last: result, credentials: l.credentials, failures: l.failures + 1}
	if result.problem == "" {
		l.failures = 0
	}
	r.queue.Changed(namespace)
	for waiting := range r.waiting {
		r.queue.Changed(waiting)
	}
	clear(r.waiting)
}

// resolve tries each credential, as a kubelet would.
func (r *resolver) resolve(ctx context.Context, request lookupRequest) (result lookupResult) {
	if request.hub != nil {
		if err := request.hub.ImportFromHub(ctx, request.image); err != nil {
			return lookupResult{problem: err.Error()}
		}
	}
	credentials := request.credentials
	if len(credentials) == 0 {
		credentials = []oci.Credential{{}}
	}
	for _, credential := range credentials {
		fetch := api.FetchRequest{Image: peers.ImageName(request.image), Username: credential.Username, Password: credential.Password}
		fetched, err := r.fetcher.Fetch(ctx, fetch, request.holders)
		switch {
		case err == nil && !fetched.Unconfirmed:
			return lookupResult{digest: digest.Digest(fetched.Digest)}
		case err == nil:
			result.digest = digest.Digest(fetched.Digest)
			result.problem = "The registry did not confirm the tag: it is down, or no longer has it."
		case result.digest == "": // an unconfirmed digest is a better result than a later error
			result.problem = peers.ErrorMessage(err)
		}
	}
	return result
}
