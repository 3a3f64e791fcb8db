package upstream

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Route describes the hosts that are asked about a repository, and holds no secret. Two clients with equal descriptions
// can expect equal responses to equal requests. That does not hold, and portable is false, if a mirror is on the
// node itself, or if a host is sent headers or a client certificate, which may identify the node.
func (c *Client) Route(repo ref.Repository) (description string, portable bool) {
	server := c.registryClient(repo, oci.Credential{})
	hosts := []repoClient{server}
	for _, m := range c.mirrorsOf(repo.Registry) {
		hosts = append(hosts, m.repoClient(c, repo))
	}
	var text strings.Builder
	for _, rc := range hosts {
		isMirror := rc.state.host != hostOf(repo.Registry)
		if isMirror && isLoopback(rc.state.host) || len(rc.state.header) > 0 || rc.sendsCertificate() {
			return "", false
		}
		resolvesTags := rc.mirror == nil || rc.mirror.serves(forTags)
		fmt.Fprintf(&text, "%s%s tags=%t\n", rc.state.host, rc.api(rc.path), resolvesTags)
	}
	return text.String(), true
}

func isLoopback(hostAndPort string) bool {
	host := (&url.URL{Host: hostAndPort}).Hostname()
	address, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && address.IsLoopback()
}

func (rc repoClient) sendsCertificate() bool {
	n := cmp.Or(rc.state.network, rc.client.network)
	config := cmp.Or(n.perHost[withPort(rc.state.host, "https")], n.standard).TLSClientConfig
	return len(config.Certificates) > 0 || config.GetClientCertificate != nil
}
