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
	// mirrorRest is how long a silent mirror is asked last instead of first.
	mirrorRest = 30 * time.Second
	// wrongRest is that time, for blobs, after a mirror has sent a wrong one. It outlasts the kubelet's longest pause between two pulls.
	wrongRest = 10 * time.Minute
)

type mirror struct {
	origin   *origin
	prefix   string // of repository paths, such as a Harbor proxy project
	silentAt atomic.Pointer[time.Time]
	wrongAt  atomic.Pointer[time.Time]

	// The rest is for one of the node's Hosts.
	ofNode            bool
	noTags, noContent bool
	rewrites          []func(path string) string
}

func (c *Client) addMirror(entry string) error {
	name, address, found := strings.Cut(entry, "=")
	if strings.Contains(entry, "@") { // so no error below can quote a password
		return errors.New("its URL may not hold a login; put that in the file of --docker-config")
	}
	if !found {
		return fmt.Errorf("%q is not REGISTRY=URL, such as docker.io=https://mirror.example", entry)
	}
	registry, err := ref.ParseRegistry(strings.TrimSpace(name))
	if err != nil {
		return err
	}
	if address = strings.TrimSpace(address); !strings.Contains(address, "://") {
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
	host := probe.Registry
	c.network.guard.named.add(host)
	c.mirrors[registry] = append(c.mirrors[registry], &mirror{
		origin: &origin{host: host, plainOnly: parsed.Scheme == "http", insecure: c.network.insecure.has(withPort(host, "https"))},
		prefix: prefix,
	})
	return nil
}

// route orders the places to ask; nil stands for the registry itself. A mirror
// that has failed is demoted and not skipped, since it may be the only way out.
func (c *Client) route(r request, now time.Time) []*mirror {
	within := func(at *time.Time, rest time.Duration) bool { return at != nil && now.Sub(*at) < rest }
	var healthy, silent, wrong []*mirror
	for _, m := range c.mirrorsOf(r.repo.Registry) {
		switch {
		case !m.serves(r.purpose) || slices.Contains(r.passedOver, m):
		case r.purpose == forDownload && within(m.wrongAt.Load(), wrongRest):
			wrong = append(wrong, m)
		case within(m.silentAt.Load(), mirrorRest):
			silent = append(silent, m)
		default:
			healthy = append(healthy, m)
		}
	}
	// Of several that sent parts of one wrong blob, each gets its turn.
	slices.SortStableFunc(wrong, func(a, b *mirror) int { return a.wrongAt.Load().Compare(*b.wrongAt.Load()) })
	return slices.Concat(healthy, []*mirror{nil}, silent, r.passedOver, wrong)
}

// mirrorsOf lists the operator's, and then the node's.
func (c *Client) mirrorsOf(registry string) []*mirror {
	if route := c.node.of(registry); route != nil {
		return slices.Concat(c.mirrors[registry], route.mirrors)
	}
	return c.mirrors[registry]
}

func (m *mirror) serves(purpose use) bool {
	return purpose == forTags && !m.noTags || purpose != forTags && !m.noContent
}

func (m *mirror) source(c *Client, repo ref.Repository) source {
	there := ref.Repository{Registry: m.origin.host, Path: path.Join(m.prefix, repo.Path)}
	for _, rewrite := range m.rewrites {
		if there.Path = rewrite(repo.Path); there.Path != repo.Path {
			break
		}
	}
	return source{client: c, origin: m.origin, label: "mirror " + there.String(), path: there.Path, ns: repo.Registry, mirror: m}
}

// withLogin gives a caller's login only to a mirror that the runtime would give it to.
func (m *mirror) withLogin(ctx context.Context, s source, caller oci.Credential) source {
	if m.ofNode && !caller.Anonymous() {
		s.login = caller
	} else if own := s.client.mirrorLogin; own != nil {
		s.login = own(ctx, ref.Repository{Registry: m.origin.host, Path: s.path})
	}
	return s
}

func (m *mirror) note(ctx context.Context, outcome error, now time.Time) {
	switch {
	case outcome == nil || oci.StatusOf(outcome) != 0:
		m.silentAt.Store(nil)
	case !errors.Is(ctx.Err(), context.Canceled):
		m.silentAt.Store(&now)
	}
}
