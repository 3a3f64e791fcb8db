package login

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const sampleProviders = `
apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
  - name: cloud
    apiVersion: credentialprovider.kubelet.k8s.io/v1
    matchImages: ["*.dkr.ecr.*.example", "reg.example:5000/team"]
    defaultCacheDuration: 10m
    args: [get-credentials, "two words"]
    env: [{name: PROFILE, value: prod}]
`

func FuzzDockerConfig(f *testing.F) {
	f.Add([]byte(`{"auths": {"https://index.docker.io/v1/": {"auth": "dTpw"}, "*.io/a": {"username": "u"}}, "credHelpers": {"a.io": "x"}, "credsStore": "y"}`), "nginx")
	f.Add([]byte(`{"[::1]:5000": {"auth": "dTpw", "identitytoken": "t"}, "experimental": "enabled"}`), "[::1]:5000/a")
	f.Add([]byte("\xff\xfe{\x00}\x00"), "a.io/a")
	f.Fuzz(func(t *testing.T, text []byte, name string) {
		credentials, err := newDockerSource(file{"config.json", text}, nil)
		repo, nameErr := ref.ParseRepository(name)
		if err != nil || nameErr != nil {
			return
		}
		matched := credentials.config.Match(repo)
		for _, credential := range matched {
			require.False(t, credential.Anonymous())
		}
		require.GreaterOrEqual(t, len(credentials.identities(repo)), len(matched))
		again, err := ParseDockerConfig(text)
		require.NoError(t, err)
		require.Equal(t, matched, again.Match(repo), "the order must not depend on a map's")
	})
}

func FuzzProviderConfig(f *testing.F) {
	f.Add([]byte(sampleProviders))
	f.Add([]byte(`{"kind": "CredentialProviderConfig", "apiVersion": "kubelet.config.k8s.io\/v1beta1", "providers": [{"name": "a",
		"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "matchImages": ["[a"], "defaultCacheDuration": "0s"}]}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		providers, _ := parseProviders(text)
		for _, p := range providers {
			require.False(t, strings.ContainsAny(p.Name, `/\ `) || strings.HasPrefix(p.Name, "."))
			require.GreaterOrEqual(t, p.defaultTTL.Seconds(), 0.0)
			(&plugin{config: p}).matches(ref.Repository{Registry: "reg.example:5000", Path: "team/app"})
		}
	})
}

func FuzzProgramOutput(f *testing.F) {
	f.Add([]byte(`{"Username": "<token>", "Secret": "s"}`))
	f.Add([]byte(`{"kind": "CredentialProviderResponse", "apiVersion": "v", "cacheKeyType": "Image", "cacheDuration": "1h", "auth": {"*.io": {"username": "u"}}}`))
	repo := ref.Repository{Registry: "a.io", Path: "b"}
	f.Fuzz(func(t *testing.T, output []byte) {
		fromHelper, _ := getFromHelper(&helperProgram{run: func(command) ([]byte, error) { return output, nil }}, "a.io")
		got, err := (&provider{APIVersion: "v"}).parseResponse(output, repo)
		if err == nil {
			require.Contains(t, []string{"a.io/b", "a.io", globalKey}, got.key)
		}
		for _, e := range append(got.credentials.match(repo), fromHelper...) {
			require.False(t, e.credential.Anonymous())
		}
	})
}
