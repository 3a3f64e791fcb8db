package hub

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
)

func kubeconfig(cluster, user string) []byte {
	return fmt.Appendf(nil, "\ufeffapiVersion: v1\r\nkind: Config\r\ncurrent-context: c\r\n"+
		"contexts: [{name: c, context: {cluster: c, user: u}}]\r\n"+
		"clusters: [{name: c, cluster: {%s}}]\r\nusers: [{name: u, user: {%s}}]\r\n", cluster, user)
}

func TestAKubeconfigMustBeSelfContained(t *testing.T) {
	const server, token = `server: "https://member.example"`, "token: hush"
	config, err := restConfig(kubeconfig(server, token))
	require.NoError(t, err)
	assert.Equal(t, "hush", config.BearerToken)
	for want, texts := range map[string][][]byte{
		"a program or a file": {
			kubeconfig(server, "exec: {command: sh}"), kubeconfig(server, "tokenFile: /token"), kubeconfig(server, "client-key: /key"),
		},
		"must be https": {
			kubeconfig(`server: "http://member.example"`, token), kubeconfig(server+", insecure-skip-tls-verify: true", token),
		},
		"a proxy":            {kubeconfig(server+`, proxy-url: "http://proxy.example"`, token)},
		"not a kubeconfig":   {kubeconfig(server, "token: [hush")},
		"no current context": {nil},
	} {
		for _, text := range texts {
			_, err := restConfig(text)
			require.ErrorContains(t, err, want)
			assert.NotContains(t, err.Error(), "hush")
		}
	}
}

func TestWhatAMemberReportsIsTruncated(t *testing.T) {
	loud := "\x1b[31m" + strings.Repeat("é", 10_000)
	problems := append([]v1alpha1.MemberProblem{{Message: loud}}, make([]v1alpha1.MemberProblem, 100)...)
	vitals := sanitizeVitals(v1alpha1.Vitals{Health: loud, FreeBytes: -1, Problems: problems})
	assert.Equal(t, "Unreadable", vitals.Health)
	assert.Zero(t, vitals.FreeBytes)
	require.Len(t, vitals.Problems, maxProblems)
	assert.Regexp(t, `^ \[31mé{1,250}\.\.\.$`, vitals.Problems[0].Message)
	assert.Len(t, sanitizeSets(make([]v1alpha1.CopyStatus, 1000), &member{}), maxLeftovers)
}
