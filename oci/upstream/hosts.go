package upstream

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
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

// hostsLife is how long the node's settings for a registry are used before they are read again.
const hostsLife = 2 * time.Second

// Host is one place where the node's runtime asks for a registry's images. Like
// the runtime, the client offers it the caller's login.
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
	// Rewrites change a repository's path. The first that does counts.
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
	// server stands in for the registry, and so has the last word if it answers.
	server *mirror
}

// nodeRoutes keeps each route, with its connections, for as long as the settings stay the same.
type nodeRoutes struct {
	read    func(registry string) []Host
	network *network
	life    time.Duration

	mu    sync.Mutex
	known *lru.Cache[string, checkedRoute]
}

type checkedRoute struct {
	*nodeRoute
	at time.Time
}

func newNodeRoutes(read func(string) []Host, n *network) *nodeRoutes {
	known, _ := lru.NewWithEvict(maxOrigins, func(_ string, old checkedRoute) { old.closeIdle() }) // fails only for a size below one
	return &nodeRoutes{read: read, network: n, life: hostsLife, known: known}
}

// of returns nil for a registry about which the node says nothing.
func (r *nodeRoutes) of(registry string) *nodeRoute {
	if r.read == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	checked, found := r.known.Get(registry)
	if found && time.Since(checked.at) < r.life {
		return checked.nodeRoute
	}
	route := checked.nodeRoute
	if hosts := r.read(registry); route == nil || !reflect.DeepEqual(hosts, route.hosts) {
		route.closeIdle()
		route = r.build(registry, hosts)
	}
	r.known.Add(registry, checkedRoute{route, time.Now()})
	return route
}

func (r *nodeRoutes) build(registry string, hosts []Host) *nodeRoute {
	if len(hosts) == 0 {
		return nil
	}
	last := len(hosts) - 1
	server := hosts[last].atAPI()
	route := &nodeRoute{hosts: hosts, server: r.mirrorFor(registry, server)}
	for i, host := range hosts[:last] {
		// Asking the server twice in a row would double each refused login and each 429.
		if host = host.atAPI(); i < last-1 || !reflect.DeepEqual(host, server) {
			route.mirrors = append(route.mirrors, r.mirrorFor(registry, host))
		}
	}
	return route
}

// atAPI replaces docker.io, which containerd's examples give as the server, and which leads to a web site.
func (h Host) atAPI() Host {
	h.URL.Host = hostOf(strings.ToLower(h.URL.Host))
	return h
}

func (r *nodeRoutes) mirrorFor(registry string, host Host) *mirror {
	name := strings.ToLower(cmp.Or(host.URL.Host, hostOf(registry)))
	m := &mirror{ofNode: true, noTags: host.NoTags, noContent: host.NoContent, origin: &origin{
		host: name, plainOnly: host.URL.Scheme == "http", insecure: r.network.insecure.has(withPort(name, "https")),
		header: host.Header, network: r.network.forHost(name, host),
	}}
	if host.URL.Host != "" {
		m.origin.root = strings.TrimSuffix(host.URL.Path, "/") + "/"
	}
	for _, rewrite := range host.Rewrites {
		if pattern, err := regexp.Compile(rewrite.Pattern); err == nil { // the runtime skips a bad one too
			m.rewrites = append(m.rewrites, func(path string) string { return pattern.ReplaceAllString(path, rewrite.Replacement) })
		}
	}
	return m
}

// forHost applies a host's settings to everything that it leads to, its token service and its storage too.
func (n *network) forHost(name string, host Host) *network {
	own, address := *n, withPort(name, "https")
	own.guard = &guard{named: maps.Clone(n.guard.named), dial: n.guard.dial}
	if host.URL.Host != "" { // the operator wrote this address; an implied one is a tenant's choice
		own.guard.named[withPort(name, host.URL.Scheme)] = true
	}
	adapt := func(base *http.Transport) *http.Transport {
		transport := base.Clone()
		transport.DialContext = own.guard.dialContext
		host.applyTo(transport.TLSClientConfig)
		return transport
	}
	own.standard, own.special = adapt(n.standard), maps.Clone(n.special)
	if flagged := n.special[address]; flagged != nil {
		own.special[address] = adapt(flagged)
	}
	return &own
}

func (h Host) applyTo(config *tls.Config) {
	config.InsecureSkipVerify = config.InsecureSkipVerify || h.SkipVerify
	if len(h.CAs) > 0 {
		if config.RootCAs != nil {
			config.RootCAs = config.RootCAs.Clone()
		} else if config.RootCAs, _ = x509.SystemCertPool(); config.RootCAs == nil {
			config.RootCAs = x509.NewCertPool()
		}
		for _, text := range h.CAs {
			config.RootCAs.AppendCertsFromPEM([]byte(text))
		}
	}
	for _, texts := range h.ClientCerts {
		if pair, err := tls.X509KeyPair([]byte(texts.Cert), []byte(texts.Key)); err == nil { // without it, the host says what it lacks
			config.Certificates = append(config.Certificates, pair)
		}
	}
}

func (r *nodeRoute) closeIdle() {
	if r != nil {
		r.server.origin.network.closeIdle()
		for _, m := range r.mirrors {
			m.origin.network.closeIdle()
		}
	}
}

func (r *nodeRoutes) closeIdle() {
	for _, route := range r.known.Values() {
		route.closeIdle()
	}
}

// roundTrip uses the node's settings for this source, if there are any.
func (s source) roundTrip(r *http.Request) (*http.Response, error) {
	if strings.EqualFold(r.URL.Host, s.origin.host) {
		for name, values := range s.origin.header {
			if r.Header.Get(name) == "" {
				r.Header[name] = values
			}
		}
	}
	return cmp.Or(s.origin.network, s.client.network).RoundTrip(r)
}

// api returns the path of something under the root of the origin's API.
func (s source) api(rest string) string { return cmp.Or(s.origin.root, "/v2/") + rest }
