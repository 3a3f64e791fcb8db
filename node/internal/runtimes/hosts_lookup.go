package runtimes

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

// hostsFileFor returns the hosts.toml that applies to a registry, searching in containerd's order.
// The first directory that exists applies, even if it has no such file.
func hostsFileFor(root fs.FS, dirs []string, registry string) (string, bool) {
	for _, dir := range dirs {
		for _, entry := range append(dirNames(registry), fallbackDir) {
			if found := relative(path.Join(dir, entry)); exists(root, found) {
				return path.Join(found, hostsName), true
			}
		}
	}
	return "", false
}

// dirNames returns the names that containerd accepts for a registry's directory: host_port_ and host:port.
func dirNames(registry string) []string {
	if colon := strings.LastIndex(registry, ":"); colon > 0 {
		return []string{registry[:colon] + "_" + registry[colon+1:] + "_", registry}
	}
	return []string{registry}
}

func parseServer(server string) *url.URL {
	if !strings.HasPrefix(server, "http") {
		server = "https://" + server
	}
	parsed, _ := url.Parse(server) // an invalid URL becomes an empty one, which matches no endpoint
	return cmp.Or(parsed, &url.URL{})
}

// site returns a server's scheme and host, without any credential that its URL contains.
func site(server string) string {
	parsed := parseServer(server)
	return parsed.Scheme + "://" + parsed.Host
}

// leadsTo reports whether server is the peer's endpoint, under any name for loopback.
func leadsTo(server, endpoint string) bool {
	parsed := parseServer(server)
	_, port, _ := net.SplitHostPort(endpoint)
	return parsed.Scheme == "http" && parsed.Port() == port &&
		(parsed.Hostname() == "localhost" || net.ParseIP(parsed.Hostname()).IsLoopback())
}

// hostsIn returns the hosts that containerd would try according to one directory's settings, apart from the peer itself.
// Files that cannot be read are left out, and named in the error.
func hostsIn(root fs.FS, dir, endpoint string) ([]upstream.Host, error) {
	name := path.Join(dir, hostsName)
	text, err := readFile(root, name)
	file := hostsFile{}
	text, _ = withoutSection(text)
	if len(text) > 0 {
		file, err = parseHosts(text)
	}
	var failures []error
	if err != nil {
		failures = append(failures, fmt.Errorf("/%s: %w", name, err))
	}
	if err != nil || len(text) == 0 {
		file = hostsFile{hostEntry: certificatesIn(root, dir)}
	}
	var hosts []upstream.Host
	add := func(address string, entry hostEntry) {
		host, err := entry.host(root, dir, address)
		hosts = append(hosts, host)
		failures = append(failures, err)
	}
	for _, address := range file.order {
		if !leadsTo(address, endpoint) {
			add(address, file.Hosts[address])
		}
	}
	if leadsTo(file.Server, endpoint) {
		file.Server = ""
	}
	add(file.Server, file.hostEntry)
	return hosts, errors.Join(failures...)
}

func (e hostEntry) host(root fs.FS, dir, address string) (upstream.Host, error) {
	lacks := func(capability string) bool {
		return len(e.Capabilities) > 0 && !slices.ContainsFunc(e.Capabilities, func(c string) bool {
			return strings.EqualFold(c, capability)
		})
	}
	host := upstream.Host{NoTags: lacks("resolve"), NoContent: lacks("pull"), SkipVerify: e.SkipVerify}
	if address != "" {
		parsed := parseServer(address)
		host.URL.Scheme, host.URL.Host, host.URL.Path = parsed.Scheme, parsed.Host, path.Clean("/"+parsed.Path)
		if !e.OverridePath && !strings.HasSuffix(host.URL.Path, "/v2") {
			host.URL.Path = path.Join(host.URL.Path, "v2")
		}
	}
	for name, value := range e.Header {
		if host.Header == nil {
			host.Header = http.Header{}
		}
		host.Header[http.CanonicalHeaderKey(name)] = texts(value)
	}
	for _, pattern := range slices.Sorted(maps.Keys(e.Rewrite)) {
		host.Rewrites = append(host.Rewrites, upstream.Rewrite{Pattern: pattern, Replacement: e.Rewrite[pattern]})
	}
	var failure error
	pem := func(name string) string {
		if !path.IsAbs(name) {
			name = path.Join(dir, name)
		}
		text, err := readFile(root, relative(name))
		if err == nil && !bytes.Contains(text, []byte("-----BEGIN ")) {
			err = errors.New("it is missing, not visible to the peer or not PEM")
		}
		if err != nil {
			failure = cmp.Or(failure, fmt.Errorf("/%s, which /%s names: %w", relative(name), dir, err))
		}
		return strings.TrimPrefix(string(text), byteOrderMark)
	}
	for _, name := range texts(e.CA) {
		host.CAs = append(host.CAs, pem(name))
	}
	for _, pair := range e.clientFiles() {
		host.ClientCerts = append(host.ClientCerts, upstream.KeyPair{Cert: pem(pair[0]), Key: pem(pair[1])})
	}
	return host, failure
}
