// Package upstream reads from registries on behalf of many tenants.
//
// A registry's refusal is an *oci.Error with its status. An answer that is
// nonsense is one with status 502. Any other error means that there was no
// answer. Errors name the registry, and never hold a credential or a signed URL.
//
// Tenants share connections and the knowledge of how a registry challenges.
// They share no token and no failure.
package upstream

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	maxOrigins = 256
	maxTokens  = 512
)

// Config says how registries are reached. Proxies come from HTTPS_PROXY,
// HTTP_PROXY and NO_PROXY.
type Config struct {
	// Insecure lists HOST[:PORT] that may use plain HTTP or an unverified certificate.
	Insecure []string
	// CAFiles are PEM files, trusted in addition to the system's roots.
	CAFiles []string
	// Allowed lists HOST[:PORT] or *.DOMAIN[:PORT]. When empty, all are allowed.
	Allowed []string
	// ClientCerts lists HOST[:PORT]=CERT,KEY.
	ClientCerts []string
	// Mirrors lists REGISTRY=URL, to be asked in order before the registry itself.
	Mirrors []string
	// MirrorLogin, if set, gives the peer's own login for a repository as a
	// mirror names it. A mirror never sees a caller's credential.
	MirrorLogin func(context.Context, ref.Repository) oci.Credential
	// Hosts, if set, gives the node's own way to a registry: its mirrors in order, and last the
	// server. It is asked again every few seconds, and returns nothing for the ordinary way.
	Hosts func(registry string) []Host
	// Retry is how long a registry that cannot be reached is tried again, for a link that drops.
	Retry     time.Duration
	UserAgent string
}

// timeouts are fields so that tests on real sockets need not wait for them.
type timeouts struct {
	header   time.Duration // from asking until the response's headers, for each hop
	stall    time.Duration // between two bytes of a body
	document time.Duration // for a whole manifest or list
	backoff  time.Duration // before the second attempt to resume; it then doubles

	nextSource  time.Duration // before the next mirror, or the registry, is asked as well
	mirrorStall time.Duration // stall, for a mirror that has begun to send
}

// Client is safe for concurrent use.
type Client struct {
	network     *network
	allowed     []string
	mirrors     map[string][]*mirror
	mirrorLogin func(context.Context, ref.Repository) oci.Credential
	node        *nodeRoutes
	timeouts    timeouts
	retry       time.Duration

	origins   *lru.Cache[string, *origin]
	tokens    *lru.Cache[tokenKey, token]
	exchanges singleflight.Group

	// lifetime bounds token exchanges, which outlive the caller who began them.
	lifetime context.Context
	end      context.CancelFunc
}

// New checks the configuration and reads its files. It sends nothing.
func New(config Config) (*Client, error) {
	network, err := newNetwork(config)
	if err != nil {
		return nil, err
	}
	c := &Client{
		network:     network,
		mirrors:     map[string][]*mirror{},
		mirrorLogin: config.MirrorLogin,
		node:        newNodeRoutes(config.Hosts, network),
		retry:       config.Retry,
		timeouts: timeouts{
			header: 30 * time.Second, stall: 30 * time.Second, document: 2 * time.Minute, backoff: 100 * time.Millisecond,
			nextSource: 5 * time.Second, mirrorStall: 10 * time.Second,
		},
	}
	if c.retry > 0 {
		c.timeouts.header, c.timeouts.stall = droppingSilence, droppingSilence
	}
	for _, entry := range config.Allowed {
		if err := c.allow(strings.TrimSpace(entry)); err != nil {
			return nil, fmt.Errorf("allowed registry: %w", err)
		}
	}
	for _, entry := range config.Mirrors {
		if err := c.addMirror(entry); err != nil {
			return nil, fmt.Errorf("registry mirror: %w", err)
		}
	}
	c.origins, _ = lru.New[string, *origin](maxOrigins) // fails only for a size below one
	c.tokens, _ = lru.New[tokenKey, token](maxTokens)
	c.lifetime, c.end = context.WithCancel(context.Background())
	return c, nil
}

// Close ends token exchanges and idle connections. Open bodies stay readable.
func (c *Client) Close() {
	c.end()
	c.network.closeIdle()
	c.node.closeIdle()
}

func (c *Client) allow(entry string) error {
	// A stand-in label lets a wildcard be checked and made canonical like any host.
	const label = "any."
	domain, wildcard := strings.CutPrefix(entry, "*.")
	if wildcard {
		entry = label + domain
	}
	registry, err := ref.ParseRegistry(entry)
	if err != nil {
		return err
	}
	if wildcard {
		registry = "*." + strings.TrimPrefix(registry, label)
	} else {
		c.network.guard.named.add(registry)
	}
	c.allowed = append(c.allowed, registry)
	return nil
}

// Allows refuses, with 403, a registry that the operator has not allowed or
// whose very name is a forbidden address.
func (c *Client) Allows(registry string) error {
	listed := slices.ContainsFunc(c.allowed, func(entry string) bool {
		suffix, wildcard := strings.CutPrefix(entry, "*")
		return entry == registry || (wildcard && strings.HasSuffix(registry, suffix))
	})
	if len(c.allowed) > 0 && !listed {
		return oci.Errorf(http.StatusForbidden, "DENIED", "%s is not among this peer's allowed registries; add it with --allowed-registry", registry)
	}
	if err := c.network.guard.checkName(withPort(registry, "https")); err != nil && len(c.mirrors[registry]) == 0 && c.node.of(registry) == nil {
		return oci.Errorf(http.StatusForbidden, "DENIED", "%s: %v", registry, err)
	}
	return nil
}

// source is one place to ask for a repository, with the login to use there.
type source struct {
	client *Client
	origin *origin
	label  string // how errors name it
	path   string // of the repository at this origin
	ns     string // the registry that a mirror stands in for
	login  oci.Credential
	mirror *mirror // nil for the registry, or the server in its place
}

func hostOf(registry string) string {
	if registry == "docker.io" {
		return "registry-1.docker.io"
	}
	return registry
}

func (c *Client) registrySource(repo ref.Repository, login oci.Credential) source {
	if route := c.node.of(repo.Registry); route != nil {
		s := route.server.source(c, repo)
		s.label, s.login, s.mirror = repo.String(), login, nil
		if s.origin.host != hostOf(repo.Registry) {
			s.label += " at " + s.origin.host
		} else {
			s.ns = ""
		}
		return s
	}
	host := hostOf(repo.Registry)
	known, ok := c.origins.Get(host)
	if !ok {
		fresh := &origin{host: host, insecure: c.network.insecure.has(withPort(host, "https"))}
		earlier, _, _ := c.origins.PeekOrAdd(host, fresh)
		known = cmp.Or(earlier, fresh)
	}
	return source{client: c, origin: known, label: repo.String(), path: repo.Path, login: login}
}

// sourceVia is a mirror, or for nil the registry, with the login to use there.
func (c *Client) sourceVia(ctx context.Context, via *mirror, r request) source {
	if via == nil {
		return c.registrySource(r.repo, r.login)
	}
	return via.withLogin(ctx, via.source(c, r.repo), r.login)
}
