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
	images := d.Inventory.Ledger.All(record.KindImage)
	slices.SortFunc(images, func(a, b record.Entry) int { return b.Image.LastUsed.Time().Compare(a.Image.LastUsed.Time()) })
	var registries []string
	for _, e := range images {
		registry, _, _ := strings.Cut(e.Repo, "/")
		if len(registries) < maxRegistries && !slices.Contains(registries, registry) && d.Origin.Allows(registry) == nil {
			registries = append(registries, registry)
		}
	}
	if len(registries) == 0 {
		found.skip(api.StepRegistry, "this peer knows of no image yet; name one to check its registry, proxy, CA and login")
		return found
	}
	slices.Sort(registries)
	each := make([]checks, len(registries))
	var probing sync.WaitGroup
	for i, registry := range registries {
		probing.Go(func() { each[i], _ = d.registry(ctx, registry, api.ResultWarning) })
	}
	probing.Wait()
	found = slices.Concat(each...)
	found.skip(api.StepLogin, "name an image to check the logins for it")
	return found
}

// registry gives failure as the result of what is broken, unless another way works.
func (d *Doctor) registry(ctx context.Context, registry string, failure api.Result) (found checks, reached bool) {
	ways := d.Origin.Probe(ctx, registry, stepPatience)
	if reached = slices.ContainsFunc(ways, func(way upstream.Way) bool { return way.Err == nil }); reached {
		failure = api.ResultWarning
	}
	for _, way := range ways {
		found = append(found, judgeWay(way, failure, time.Now())...)
	}
	return found, reached
}

func judgeWay(way upstream.Way, failure api.Result, now time.Time) (found checks) {
	host := way.Host
	if way.Mirror {
		host = "the mirror " + host
	}
	switch {
	case way.Stage == upstream.AtProxy:
		found.add(api.StepProxy, failure, "Check the address and login in HTTPS_PROXY and HTTP_PROXY, and that the proxy allows this host; or list the host in NO_PROXY.",
			"%s does not lead to %s: %v", way.Proxy, host, way.Err)
		return found
	case way.Proxy == "":
		found.skip(api.StepProxy, "none is set for %s", host)
	default:
		found.pass(api.StepProxy, "%s goes through %s", host, way.Proxy)
	}
	switch way.Stage {
	case upstream.AtName:
		found.add(api.StepRegistry, failure, "Check the name, and the node's DNS. Behind a proxy, set HTTPS_PROXY for the peer.", "%s has no address: %v", host, way.Err)
	case upstream.AtConnection:
		found.add(api.StepRegistry, failure, "Check that it runs and that the node may reach it. Behind a proxy, set HTTPS_PROXY for the peer.", "%s does not answer: %v", host, way.Err)
	default:
		if way.Stage == upstream.Answered && way.Err != nil {
			found.add(api.StepRegistry, failure, "Check the name, and whether a proxy or a login page stands between the node and the registry.",
				"at %s, %v", host, way.Err)
			return found
		}
		found.pass(api.StepRegistry, "%s answers", host)
		found = append(found, judgeCertificate(host, way, failure, now)...)
	}
	if skew := way.Date.Sub(now); !way.Date.IsZero() && skew.Abs() > harmfulSkew {
		found.add(api.StepClock, api.ResultWarning, "Check this node's clock: tokens and certificates are judged by it.", "%s is %s", host, describeSkew(skew))
	}
	return found
}

func judgeCertificate(host string, way upstream.Way, failure api.Result, now time.Time) (found checks) {
	switch certificate := way.Certificate; {
	case way.Err != nil && certificate != nil:
		found.add(api.StepCA, failure, certificateCure(way.Err), "the certificate of %s, from %.200q, is refused: %v", host, certificate.Issuer, way.Err)
	case way.Err != nil:
		found.add(api.StepCA, failure, certificateCure(way.Err), "no TLS with %s: %v", host, way.Err)
	case certificate == nil:
		found.skip(api.StepCA, "%s speaks plain HTTP, which is allowed for it", host)
	case way.Unverified:
		found.skip(api.StepCA, "%s is an --insecure-registry, so its certificate is not checked", host)
	case certificate.NotAfter.Sub(now) < expiresSoon:
		found.add(api.StepCA, api.ResultWarning, "Have it renewed.", "the certificate of %s expires %s", host, humanize.RelTime(certificate.NotAfter, now, "ago", "from now"))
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
