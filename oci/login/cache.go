package login

import (
	"context"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"
)

const (
	maxCachedResults = 512
	// failureTTL keeps a broken program from being run for every request of a pull.
	failureTTL = 5 * time.Second
)

// result is the credentials that a program returned, with the key and the time for which they may be cached.
type result struct {
	credentials keyring
	key         string
	ttl         time.Duration
}

type cachedResult struct {
	credentials keyring
	err         error
	expires     time.Time
}

// resultCache caches the results of a credential program. Concurrent callers share one run.
type resultCache struct {
	runner  *runner
	entries *lru.Cache[string, cachedResult]
	running singleflight.Group
}

func newResultCache(runner *runner) *resultCache {
	entries, _ := lru.New[string, cachedResult](maxCachedResults) // fails only for a size below one
	return &resultCache{runner: runner, entries: entries}
}

// get returns the result that is cached under the first of keys that has one, and otherwise calls run.
// The most specific key comes first.
func (c *resultCache) get(ctx context.Context, keys []string, run func() (result, error)) (keyring, error) {
	if cached, ok := c.lookup(keys); ok {
		return cached.credentials, cached.err
	}
	done := c.running.DoChan(keys[0], func() (any, error) {
		if cached, ok := c.lookup(keys); ok {
			return cached.credentials, cached.err
		}
		got, err := run()
		if err != nil {
			got = result{key: keys[0], ttl: failureTTL}
		}
		if got.ttl > 0 {
			c.entries.Add(got.key, cachedResult{credentials: got.credentials, err: err, expires: c.runner.now().Add(got.ttl)})
		}
		return got.credentials, err
	})
	select {
	case shared := <-done:
		return shared.Val.(keyring), shared.Err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (c *resultCache) lookup(keys []string) (cachedResult, bool) {
	for _, key := range keys {
		if cached, ok := c.entries.Get(key); ok && c.runner.now().Before(cached.expires) {
			return cached, true
		}
	}
	return cachedResult{}, false
}
