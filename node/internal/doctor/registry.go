package doctor

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

const (
	maxRegistries = 8
	expiresSoon   = 7 * 24 * time.Hour
)

// knownRegistries only warns: a mesh may hold images of registries that it was never meant to reach.
func (d *Doctor) knownRegistries(ctx context.Context) (found checks) {
	images := d.Records.All(record.KindImage)
	slices.SortFunc(images, func(a, b record.Entry) int { return b.Image.LastUsed.Time().Compare(a.Image.LastUsed.Time()) })
	var names []string
	for _, e := range images {
		registry, _, _ := strings.Cut(e.Repo, "/")
		if len(names) < maxRegistries && !slices.Contains(names, registry) && d.Upstream.Allows(registry) == nil {
			names = append(names, registry)
		}
	}
	if len(names) == 0 {
		found.skip(api.StepRegistry, "this peer knows of no image yet; name one to check its registry, proxy, CA and credential")
		return found
	}
	slices.Sort(names)
	each := make([]checks, len(names))
	var probing sync.WaitGroup
	for i, registry := range names {
		probing.Go(func() { each[i], _ = d.registry(ctx, registry, api.ResultWarning) })
	}
	probing.Wait()
	found = slices.Concat(each...)
	found.skip(api.StepLogin, "name an image to check the credentials for it")
	return found
}

// registry probes a registry and its mirrors. What is broken gets the result failure, or only a warning if one of them works.
func (d *Doctor) registry(ctx context.Context, registry string, failure api.Result) (found checks, reached bool) {
	routes := d.Upstream.Probe(ctx, registry, stepTimeout)
	reached = slices.ContainsFunc(routes, func(route upstream.Way) bool { return route.Err == nil })
	if reached {
		failure = api.ResultWarning
	}
	for _, route := range routes {
		found = append(found, checkRoute(route, failure, time.Now())...)
	}
	return found, reached
}

func checkRoute(route upstream.Way, failure api.Result, now time.Time) (found checks) {
	host := route.Host
	if route.Mirror {
		host = "the mirror " + host
	}
	switch {
	case route.Stage == upstream.AtProxy:
		found.add(api.StepProxy, failure,
			"Check the address and credential in HTTPS_PROXY and HTTP_PROXY, and that the proxy allows this host; or list the host in NO_PROXY.",
			"%s does not lead to %s: %v", route.Proxy, host, route.Err)
		return found
	case route.Proxy == "":
		found.skip(api.StepProxy, "none is set for %s", host)
	default:
		found.pass(api.StepProxy, "%s goes through %s", host, route.Proxy)
	}
	switch route.Stage {
	case upstream.AtName:
		found.add(api.StepRegistry, failure, "Check the name, and the node's DNS. Behind a proxy, set HTTPS_PROXY for the peer.",
			"%s has no address: %v", host, route.Err)
	case upstream.AtConnection:
		found.add(api.StepRegistry, failure, "Check that it runs and that the node may reach it. Behind a proxy, set HTTPS_PROXY for the peer.",
			"%s does not answer: %v", host, route.Err)
	default:
		if route.Stage == upstream.Answered && route.Err != nil {
			found.add(api.StepRegistry, failure, "Check the name, and whether a proxy or a login page stands between the node and the registry.",
				"at %s, %v", host, route.Err)
			return found
		}
		found.pass(api.StepRegistry, "%s answers", host)
		found = append(found, checkCertificate(host, route, failure, now)...)
	}
	if skew := route.Date.Sub(now); !route.Date.IsZero() && skew.Abs() > harmfulSkew {
		found.add(api.StepClock, api.ResultWarning, "Check this node's clock: tokens and certificates are judged by it.",
			"%s is %s", host, describeSkew(skew))
	}
	return found
}

func checkCertificate(host string, route upstream.Way, failure api.Result, now time.Time) (found checks) {
	switch certificate := route.Certificate; {
	case route.Err != nil && certificate != nil:
		found.add(api.StepCA, failure, certificateCure(route.Err),
			"the certificate of %s, from %.200q, is refused: %v", host, certificate.Issuer, route.Err)
	case route.Err != nil:
		found.add(api.StepCA, failure, certificateCure(route.Err), "no TLS with %s: %v", host, route.Err)
	case certificate == nil:
		found.skip(api.StepCA, "%s speaks plain HTTP, which is allowed for it", host)
	case route.Unverified:
		found.skip(api.StepCA, "%s is an --insecure-registry, so its certificate is not checked", host)
	case certificate.NotAfter.Sub(now) < expiresSoon:
		found.add(api.StepCA, api.ResultWarning, "Have it renewed.",
			"the certificate of %s expires %s", host, humanize.RelTime(certificate.NotAfter, now, "ago", "from now"))
	default:
		found.pass(api.StepCA, "the certificate of %s, from %.200q, is trusted", host, certificate.Issuer)
	}
	return found
}

func certificateCure(err error) string {
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	_, otherName := errors.AsType[x509.HostnameError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	invalid, isInvalid := errors.AsType[x509.CertificateInvalidError](err)
	switch {
	case notTLS:
		return "If it is meant to speak plain HTTP, allow that with --insecure-registry."
	case otherName:
		return "Use a name that the certificate lists, or have it issued for this one."
	case isInvalid && invalid.Reason == x509.Expired:
		return "Check this node's clock, and have the certificate renewed if that is right."
	case untrusted:
		return "Add that issuer's certificate with --registry-ca, or the chart's upstream.caBundle."
	default:
		return "If it wants a client certificate, give one with --registry-client-cert."
	}
}
