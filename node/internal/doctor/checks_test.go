package doctor

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// One machine has one clock, so skews are made up.
func TestClocksAreJudgedByTheWorstAndBlameTheOddOneOut(t *testing.T) {
	judge := func(skews ...time.Duration) api.Check {
		var results []probed
		for i, skew := range skews {
			r := probed{result: mesh.Probing{In: []mesh.Port{{}}, Skew: skew}}
			r.member.Name = fmt.Sprint("n", i)
			results = append(results, r)
		}
		found := checkClocks(results)
		require.Len(t, found, 1)
		return found[0]
	}
	assert.Equal(t, api.ResultSkipped, judge().Result)
	assert.Equal(t, api.ResultOK, judge(time.Second, -time.Second).Result)
	some := judge(0, -10*time.Second)
	assert.Equal(t, api.ResultWarning, some.Result)
	assert.Equal(t, "n1 is 10s behind", some.Message)
	all := judge(time.Hour, time.Hour)
	assert.Equal(t, api.ResultFailed, all.Result)
	assert.Contains(t, all.Cure, "this node's clock")
}

func TestEachWayToFailHasItsOwnStepAndCure(t *testing.T) {
	now, broken := time.Now(), errors.New("broken")
	refused := func(err error) upstream.Way {
		return upstream.Way{Stage: upstream.AtCertificate, Err: &tls.CertificateVerificationError{Err: err}, Certificate: &x509.Certificate{}}
	}
	for _, c := range []struct {
		route  upstream.Way
		step   api.Step
		result api.Result
		cure   string
	}{
		{upstream.Way{Stage: upstream.AtProxy, Proxy: "http://proxy", Err: broken}, api.StepProxy, api.ResultFailed, "HTTPS_PROXY"},
		{upstream.Way{Stage: upstream.AtName, Err: broken}, api.StepRegistry, api.ResultFailed, "DNS"},
		{upstream.Way{Stage: upstream.AtCertificate, Err: tls.RecordHeaderError{}}, api.StepCA, api.ResultFailed, "--insecure-registry"},
		{upstream.Way{Stage: upstream.AtCertificate, Err: broken}, api.StepCA, api.ResultFailed, "--registry-client-cert"},
		{refused(x509.HostnameError{Certificate: &x509.Certificate{}}), api.StepCA, api.ResultFailed, "a name that the certificate lists"},
		{refused(x509.CertificateInvalidError{Reason: x509.Expired}), api.StepCA, api.ResultFailed, "renewed"},
		{upstream.Way{Stage: upstream.Answered, Certificate: &x509.Certificate{NotAfter: now.Add(time.Hour)}}, api.StepCA, api.ResultWarning, "renewed"},
		{upstream.Way{Stage: upstream.Answered, Date: now.Add(time.Hour)}, api.StepClock, api.ResultWarning, "clock"},
	} {
		found := checkRoute(c.route, api.ResultFailed, now)
		last := found[len(found)-1]
		assert.Equal(t, c.step, last.Step, last)
		assert.Equal(t, c.result, last.Result, last)
		assert.Contains(t, last.Cure, c.cure)
	}
}
