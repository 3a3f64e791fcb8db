package runtimes

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	maxRegistries = 256
	// statusLag is how long the kubelet may take to list an image that was pulled before the peer started.
	statusLag = time.Minute
	// The list is polled often until the runtime has sent the peer a request, and rarely after that.
	pollEvery          = time.Minute
	pollEveryOnceAsked = 10 * time.Minute
	// longestList is the most images that the kubelet lists by default. It lists the largest first.
	longestList = 50
)

// bypassDetector detects pulls that bypassed the peer, by watching for new images in the runtime. Checking the
// files is not enough: containerd may have been started with other settings, or be a release that misreads them.
type bypassDetector struct {
	// evidence has, for each registry, an image that bypassed the peer, or "" once the runtime has sent the peer a request.
	// The cache is safe for concurrent use.
	evidence *lru.Cache[string, string]
}

func newBypassDetector() *bypassDetector {
	evidence, _ := lru.New[string, string](maxRegistries) // fails only for a size below 1
	return &bypassDetector{evidence: evidence}
}

func (d *bypassDetector) asked(registry string) { d.evidence.Add(registry, "") }

func (d *bypassDetector) bypasses() (faults []string) {
	for _, image := range d.evidence.Values() {
		if image != "" {
			faults = append(faults, fmt.Sprintf("the runtime has pulled %s without asking this peer", image))
		}
	}
	slices.Sort(faults)
	return faults
}

func (d *bypassDetector) follow(ctx context.Context, list func(context.Context) ([]Image, error)) {
	var before []Image
	pause := statusLag
	for loop.Sleep(ctx, pause+rand.N(pause/4)) {
		if now, err := list(ctx); err == nil && len(now) > 0 {
			if before != nil {
				d.compare(before, now)
			}
			before = now
		}
		pause = pollEvery
		if slices.Contains(d.evidence.Values(), "") {
			pause = pollEveryOnceAsked
		}
	}
}

func (d *bypassDetector) compare(before, now []Image) {
	known := map[string]bool{}
	smallest := before[0].Size
	for _, image := range before {
		smallest = min(smallest, image.Size)
		for _, name := range image.Names {
			known[name] = true
		}
	}
	for _, image := range now {
		// If the list was full, a small image may be an old one that only now fits in it.
		maybeOld := len(before) >= longestList && image.Size <= smallest
		if maybeOld || slices.ContainsFunc(image.Names, func(name string) bool { return known[name] }) {
			continue
		}
		if pulled, found := pulledName(image); found {
			d.evidence.ContainsOrAdd(pulled.Registry, pulled.String())
		}
	}
}

// pulledName returns the repository that an image was pulled from. It ignores rewritten names, and images that
// were built or imported on the node, which have no digest under a registry's name.
func pulledName(image Image) (ref.Repository, bool) {
	for _, name := range image.Names {
		parsed, err := ref.Parse(name)
		if err == nil && parsed.Digest != "" && !strings.HasPrefix(name, "localhost") &&
			!strings.HasPrefix(parsed.Repository.Path, "library/import-") {
			return parsed.Repository, true
		}
	}
	return ref.Repository{}, false
}
