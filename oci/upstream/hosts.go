package upstream

import (
	"cmp"
	"crypto/tls"
	"maps"
	"net/http"
	"net/url"
	"reflect"
	"regexp"
	"strings"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
)

// hostsTTL is how long the node's settings for a registry are used before they are read again.
const hostsTTL = 2 * time.Second

// Host is a server or mirror from which the node's runtime pulls a registry's images. Like the runtime, the client
// offers it the caller's credential.
type Host struct {
	// URL is the root of its API, such as https://mirror.example/v2. Without a host, it is the registry itself.
	URL url.URL
	// NoTags and NoContent are set for a host that is not trusted to resolve tags, or not used for pulls.
	NoTags, NoContent bool
	// CAs are PEM texts, trusted in addition to the client's own.
	CAs         []string
	ClientCerts []KeyPair
	SkipVerify  bool
	Header      http.Header
	// Rewrites change a repository's path. Only the first one that changes it is applied.
	Rewrites []Rewrite
}

// KeyPair holds two PEM texts.
type KeyPair struct{ Cert, Key string }

// Rewrite replaces what a regular expression matches.
type Rewrite struct{ Pattern, Replacement string }

// nodeRoute is a registry's Hosts, made ready for use.
type nodeRoute struct {
	hosts   []Host
	mirrors []*mirror
	// server replaces the registry, so its response overrules those of the mirrors.
	server *mirror
}

// nodeRoutes caches each registry's route, with its connections, for as long as the node's settings stay the same.
type nodeRoutes struct {
	read    func(registry string) []Host
	network *network
	ttl     time.Duration

	mu    sync.Mutex
	known *lru.Cache[string, cachedRoute]
}

type cachedRoute struct {
	route  *nodeRoute
	readAt time.Time
}

func newNodeRoutes(read func(string) []Host, n *network) *nodeRoutes {
	closeEvicted := func(_ string, old cachedRoute) { old.route.closeIdle() }
	known, _ := lru.NewWithEvict(maxHosts, closeEvicted) // fails only for a size below one
	return &nodeRoutes{read: read, network: n, ttl: hostsTTL, known: known}
}

// lookup returns nil if the node has no settings for the registry.
func (r *nodeRoutes) lookup(registry string) *nodeRoute {
	if r.read == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	cached, found := r.known.Get(registry)
	if found && time.Since(cached.readAt) < r.ttl {
		return cached.route
	}
	route := cached.route
	if hosts := r.read(registry); route == nil || !reflect.DeepEqual(hosts, route.hosts) {
		route.closeIdle()
		route = r.build(registry, hosts)
	}
	r.known.Add(registry, cachedRoute{route, time.Now()})
	return route
}

func (r *nodeRoutes) build(registry string, hosts []Host) *nodeRoute {
	if len(hosts) == 0 {
		return nil
	}
	last := len(hosts) - 1
	server := hosts[last].withAPIHost()
	route := &nodeRoute{hosts: hosts, server: r.mirrorFor(registry, server)}
	for i, host := range hosts[:last] {
		// A last mirror that equals the server is left out. Trying it twice would double each failed authentication and
		// each 429.
		host = host.withAPIHost()
		if i < last-1 || !reflect.DeepEqual(host, server) {
			route.mirrors = append(route.mirrors, r.mirrorFor(registry, host))
		}
	}
	return route
}

// withAPIHost replaces docker.io with the host of its API. containerd's examples give docker.io as the server, but it
// redirects to a web site.
func (h Host) withAPIHost() Host {
	h.URL.Host = hostOf(strings.ToLower(h.URL.Host))
	return h
}

func (r *nodeRoutes) mirrorFor(registry string, host Host) *mirror {
	name := strings.ToLower(cmp.Or(host.URL.Host, hostOf(registry)))
	m := &mirror{fromNode: true, noTags: host.NoTags, noContent: host.NoContent, state: r.network.newHostState(name, host.URL.Scheme)}
	m.state.header = host.Header
	m.state.network = r.network.forHost(name, host)
	if host.URL.Host != "" {
		m.state.root = strings.TrimSuffix(host.URL.Path, "/") + "/"
	}
	for _, rewrite := range host.Rewrites {
		if pattern, err := regexp.Compile(rewrite.Pattern); err == nil { // the runtime skips a bad one too
			m.rewrites = append(m.rewrites, func(path string) string { return pattern.ReplaceAllString(path, rewrite.Replacement) })
		}
	}
	return m
}

// forHost returns a network that applies a host's settings to every request made for it, including those to its token
// service and its storage.
func (n *network) forHost(name string, host Host) *network {
	own := *n
	address := withPort(name, "https")
	own.guard = &guard{configured: maps.Clone(n.guard.configured), dial: n.guard.dial}
	if host.URL.Host != "" { // the operator configured this address, whereas a registry's name is chosen by a tenant
		own.guard.configured[withPort(name, host.URL.Scheme)] = true
	}
	adapt := func(base *http.Transport) *http.Transport {
		transport := base.Clone()
		transport.DialContext = own.guard.dialContext
		host.applyTo(transport.TLSClientConfig)
		return transport
	}
	own.standard = adapt(n.standard)
	own.perHost = maps.Clone(n.perHost)
	if flagged := n.perHost[address]; flagged != nil {
		own.perHost[address] = adapt(flagged)
	}
	return &own
}

func (h Host) applyTo(config *tls.Config) {
	config.InsecureSkipVerify = config.InsecureSkipVerify || h.SkipVerify
	if len(h.CAs) > 0 {
		if config.RootCAs != nil {
			config.RootCAs = config.RootCAs.Clone()
		} else {
			config.RootCAs = systemRoots()
		}
		for _, text := range h.CAs {
			config.RootCAs.AppendCertsFromPEM([]byte(text))
		}
	}
	for _, texts := range h.ClientCerts {
		// An invalid pair is left out. The host's error then says that a certificate is required.
		if pair, err := tls.X509KeyPair([]byte(texts.Cert), []byte(texts.Key)); err == nil {
			config.Certificates = append(config.Certificates, pair)
		}
	}
}

func (r *nodeRoute) closeIdle() {
	if r != nil {
		r.server.state.network.closeIdle()
		for _, m := range r.mirrors {
			m.state.network.closeIdle()
		}
	}
}

func (r *nodeRoutes) closeIdle() {
	for _, cached := range r.known.Values() {
		cached.route.closeIdle()
	}
}

// roundTrip sends one request, with the node's settings for this host if there are any.
func (rc repoClient) roundTrip(r *http.Request) (*http.Response, error) {
	if strings.EqualFold(r.URL.Host, rc.state.host) {
		for name, values := range rc.state.header {
			if r.Header.Get(name) == "" {
				r.Header[name] = values
			}
		}
	}
	return cmp.Or(rc.state.network, rc.client.network).RoundTrip(r)
}

// api returns the URL path of rest under the root of the host's API.
func (rc repoClient) api(rest string) string { return cmp.Or(rc.state.root, "/v2/") + rest }
