package upstream

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	// unresponsiveDemotion is how long a mirror that did not respond is tried last instead of first.
	unresponsiveDemotion = 30 * time.Second
	// corruptDemotion is the same for blob downloads, after a mirror has sent wrong bytes. It is longer than the
	// kubelet's longest back-off between two pulls.
	corruptDemotion = 10 * time.Minute
)

type mirror struct {
	state          *hostState
	prefix         string // of repository paths, such as a Harbor proxy project
	unresponsiveAt atomic.Pointer[time.Time]
	corruptAt      atomic.Pointer[time.Time]

	// The remaining fields are set only for one of the node's Hosts.
	fromNode          bool
	noTags, noContent bool
	rewrites          []func(path string) string
}

func (c *Client) addMirror(entry string) error {
	name, address, found := strings.Cut(entry, "=")
	if strings.Contains(entry, "@") { // so no error below can quote a password
		return errors.New("its URL may not hold a credential; put that in the file of --docker-config")
	}
	if !found {
		return fmt.Errorf("%q is not REGISTRY=URL, such as docker.io=https://mirror.example", entry)
	}
	registry, err := ref.ParseRegistry(strings.TrimSpace(name))
	if err != nil {
		return err
	}
	address = strings.TrimSpace(address)
	if !strings.Contains(address, "://") {
		address = "https://" + address
	}
	parsed, err := url.Parse(address)
	if err != nil || (parsed.Scheme != "https" && parsed.Scheme != "http") || parsed.RawQuery != "" || parsed.Fragment != "" {
		return fmt.Errorf("%q is not an http or https URL without a query", address)
	}
	prefix := strings.Trim(strings.TrimPrefix(parsed.Path+"/", "/v2/"), "/")
	probe, err := ref.NewRepository(parsed.Host, path.Join(prefix, "a/b"))
	if err != nil {
		return fmt.Errorf("%q: %w", address, err)
	}
	c.network.guard.configured.add(probe.Registry)
	c.mirrors[registry] = append(c.mirrors[registry], &mirror{state: c.network.newHostState(probe.Registry, parsed.Scheme), prefix: prefix})
	return nil
}

// route returns the hosts to try, in order; nil stands for the registry itself. A mirror that has failed is demoted and
// not skipped, because it may be the only host that can be reached.
func (c *Client) route(op operation, now time.Time) []*mirror {
	within := func(at *time.Time, period time.Duration) bool { return at != nil && now.Sub(*at) < period }
	var healthy, unresponsive, corrupt []*mirror
	for _, m := range c.mirrorsOf(op.repo.Registry) {
		switch {
		case !m.serves(op.purpose) || slices.Contains(op.failedMirrors, m):
		case op.purpose == forDownload && within(m.corruptAt.Load(), corruptDemotion):
			corrupt = append(corrupt, m)
		case within(m.unresponsiveAt.Load(), unresponsiveDemotion):
			unresponsive = append(unresponsive, m)
		default:
			healthy = append(healthy, m)
		}
	}
	// When several mirrors sent parts of one wrong blob, the one blamed longest ago comes first, so that each gets
	// tried.
	slices.SortStableFunc(corrupt, func(a, b *mirror) int { return a.corruptAt.Load().Compare(*b.corruptAt.Load()) })
	route := slices.Concat(healthy, []*mirror{nil}, unresponsive, op.failedMirrors, corrupt)
	if op.source == nil {
		return route
	}
	// A download stays with its host, since those before it lacked the blob or failed.
	switch position := slices.Index(route, op.source.via); {
	case position >= 0 && op.extra:
		return route[position : position+1]
	case position >= 0 && position <= len(healthy):
		return slices.Concat(route[position:position+1], route[:position], route[position+1:])
	default:
		return route
	}
}

// mirrorsOf lists the mirrors of Config.Mirrors, and then those of the node.
func (c *Client) mirrorsOf(registry string) []*mirror {
	if route := c.node.lookup(registry); route != nil {
		return slices.Concat(c.mirrors[registry], route.mirrors)
	}
	return c.mirrors[registry]
}

func (m *mirror) serves(purpose purpose) bool {
	return purpose == forTags && !m.noTags || purpose != forTags && !m.noContent
}

func (m *mirror) repoClient(c *Client, repo ref.Repository) repoClient {
	mirrored := ref.Repository{Registry: m.state.host, Path: path.Join(m.prefix, repo.Path)}
	for _, rewrite := range m.rewrites {
		mirrored.Path = rewrite(repo.Path)
		if mirrored.Path != repo.Path {
			break
		}
	}
	return repoClient{client: c, state: m.state, label: "mirror " + mirrored.String(), path: mirrored.Path, ns: repo.Registry, mirror: m}
}

// recordResult notes whether a mirror has responded. It does nothing for nil, which stands for the registry.
func (m *mirror) recordResult(ctx context.Context, err error) {
	switch {
	case m == nil:
	case err == nil || oci.StatusOf(err) != 0:
		m.unresponsiveAt.Store(nil)
	case !errors.Is(ctx.Err(), context.Canceled):
		m.unresponsiveAt.Store(new(time.Now()))
	}
}
