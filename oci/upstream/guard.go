package upstream

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"
)

const dialTimeout = 10 * time.Second

var (
	// metadataServices are the cloud metadata addresses that are not in a link-local range.
	metadataServices = []netip.Addr{netip.MustParseAddr("fd00:ec2::254"), netip.MustParseAddr("100.100.100.200")}
	nat64            = netip.MustParsePrefix("64:ff9b::/96")
)

// addresses is a set of HOST:PORT.
type addresses map[string]bool

// add adds HOST[:PORT]. Without a port it adds the ports of HTTP and HTTPS.
func (a addresses) add(host string) {
	a[withPort(host, "http")] = true
	a[withPort(host, "https")] = true
}

func (a addresses) has(address string) bool { return a[strings.ToLower(address)] }

func withPort(host, scheme string) string {
	host = strings.ToLower(host)
	if _, port, err := net.SplitHostPort(host); err == nil && port != "" {
		return host
	}
	if scheme == "http" {
		return strings.TrimSuffix(host, ":") + ":80"
	}
	return strings.TrimSuffix(host, ":") + ":443"
}

// guard prevents connections to the node's own services and to cloud metadata. Tenants choose image names and, through
// their registries, redirects.
type guard struct {
	configured addresses // named by the operator, and so allowed on loopback
	// dial must call permit with each address that DNS gave, before connecting to it.
	dial func(ctx context.Context, address string, permit func(netip.AddrPort) error) (net.Conn, error)
}

func (g *guard) dialContext(ctx context.Context, _, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	return g.dial(ctx, address, func(resolved netip.AddrPort) error { return g.check(address, resolved) })
}

func (g *guard) check(address string, resolved netip.AddrPort) error {
	ip := resolved.Addr().WithZone("").Unmap()
	if raw := ip.As16(); nat64.Contains(ip) {
		ip = netip.AddrFrom4([4]byte(raw[12:]))
	}
	switch {
	case ip.IsLinkLocalUnicast() || ip.IsMulticast() || slices.Contains(metadataServices, ip):
		return fmt.Errorf("%s is a link-local, multicast or cloud metadata address, which a peer never contacts", ip)
	case !ip.IsLoopback() && !ip.IsUnspecified():
		return nil
	case g.configured.has(address) || g.configured.has(netip.AddrPortFrom(ip, resolved.Port()).String()):
		return nil
	default:
		return fmt.Errorf("%s is on this node's loopback; if it is a registry, name it with --insecure-registry or --allowed-registry",
			address)
	}
}

// checkName checks an address that needs no DNS lookup. Behind a proxy, which resolves names itself, this is the only
// check.
func (g *guard) checkName(address string) error {
	literal := address
	if port, local := strings.CutPrefix(address, "localhost:"); local {
		literal = "127.0.0.1:" + port
	}
	if target, err := netip.ParseAddrPort(literal); err == nil {
		return g.check(address, target)
	}
	return nil
}
