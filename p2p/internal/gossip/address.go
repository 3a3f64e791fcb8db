package gossip

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/network"
)

const (
	resolveTimeout = 3 * time.Second
	// maxPort leaves room for the ports of calls and blobs, which are the next two.
	maxPort = 65535 - 2
)

// Addresses turns the flags --mesh-listen and --advertise-address into the address to bind and the one to give other peers.
func Addresses(host network.Network, listen, advertise string) (bind netip.AddrPort, advertised netip.Addr, err error) {
	name, portText, err := net.SplitHostPort(listen)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil || port > maxPort {
		return bind, advertised, fmt.Errorf("--mesh-listen %q is not HOST:PORT with a port up to %d; try :7440", listen, maxPort)
	}
	ip := netip.IPv4Unspecified()
	if name != "" {
		found, err := resolve(context.Background(), host, name)
		if err != nil {
			return bind, advertised, fmt.Errorf("--mesh-listen: %w; give an address of this machine", err)
		}
		ip = preferIPv4(found)
	}
	switch {
	case advertise != "":
		advertised, err = netip.ParseAddr(advertise)
		if err != nil || advertised.IsUnspecified() {
			err = fmt.Errorf("--advertise-address %q is not a usable IP address; give the one that other peers reach", advertise)
			return bind, advertised, err
		}
	case !ip.IsUnspecified():
		advertised = ip
	default:
		advertised = interfaceAddress(host)
	}
	advertised = advertised.Unmap()
	if ip.IsUnspecified() && advertised.Is6() {
		ip = netip.IPv6Unspecified()
	} else if ip.IsUnspecified() {
		ip = netip.IPv4Unspecified()
	}
	return netip.AddrPortFrom(ip, uint16(port)), advertised, nil
}

func resolve(ctx context.Context, host network.Network, name string) ([]netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	found, err := host.LookupNetIP(ctx, "ip", name)
	for i := range found {
		found[i] = found[i].Unmap()
	}
	return found, err
}

// preferIPv4 returns the first IPv4 address, or the first of all if there is none.
func preferIPv4(addresses []netip.Addr) netip.Addr {
	return addresses[max(0, slices.IndexFunc(addresses, netip.Addr.Is4))]
}

// interfaceAddress falls back on loopback, so that a machine with no network still runs a mesh of one.
func interfaceAddress(host network.Network) netip.Addr {
	all, _ := host.InterfaceAddrs()
	var usable []netip.Addr
	for _, address := range all {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
			usable = append(usable, prefix.Addr())
		}
	}
	if len(usable) == 0 {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return preferIPv4(usable)
}
