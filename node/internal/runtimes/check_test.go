package runtimes_test

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/runtimes"
)

func TestCheck(t *testing.T) {
	const (
		containerd = "run/containerd/containerd.sock"
		crio       = "run/crio/crio.sock"
		fallback   = "etc/containerd/certs.d/_default/hosts.toml"
		allowed    = "[[registry]]\nlocation = \"localhost:7439\"\ninsecure = true\n"
	)
	type files map[string]string
	for name, tc := range map[string]struct {
		files files
		want  api.Result
		says  string
	}{
		"containerd with no settings": {files{containerd: ""}, api.ResultOK, "containerd"},
		"another server for all": {
			files{containerd: "", fallback: `server = "https://me:hidden@proxy.example"`},
			api.ResultFailed, "another server, https://proxy.example",
		},
		"a mirror for all": {
			files{containerd: "", fallback: "[host.\"http://10.0.0.1:30020\"]\ncapabilities = [\"pull\"]"},
			api.ResultWarning, "10.0.0.1:30020",
		},
		"the peer as that mirror": {files{
			containerd: "", fallback: "server = \"https://x.example\"\n[host.\"http://127.0.0.1:7439\"]",
		}, api.ResultOK, "let it pull"},
		"the cure": {files{
			containerd: "", fallback: `server = "proxy.example"`,
			"etc/containerd/certs.d/localhost:7439/hosts.toml": `server = "http://localhost:7439"`,
		}, api.ResultOK, "let it pull"},
		"TLS to the endpoint": {files{
			containerd: "", "etc/containerd/certs.d/localhost_7439_/hosts.toml": `server = "localhost:7439"`,
		}, api.ResultFailed, "https://localhost:7439"},
		"a directory of its own": {files{
			containerd: "", "etc/containerd/config.toml": "\ufeffversion = 3\r\n[plugins.'io.containerd.cri.v1.images'.registry]\r\n  config_path = '/none:/opt/hosts'\r\n",
			"opt/hosts/_default/hosts.toml": `server = "proxy.example"`,
		}, api.ResultFailed, "/opt/hosts/_default/hosts.toml"},
		"k3s": {files{
			"run/k3s/containerd/containerd.sock": "", "k/_default/hosts.toml": `server = "proxy.example"`,
			"var/lib/rancher/k3s/agent/etc/containerd/config.toml": "[plugins.\"io.containerd.grpc.v1.cri\".registry]\nconfig_path = \"/k\"",
		}, api.ResultFailed, "/k/_default"},
		"a broken file":          {files{containerd: "", fallback: "\n\nserver = oops"}, api.ResultWarning, "line 3"},
		"CRI-O with no settings": {files{crio: ""}, api.ResultFailed, "plain HTTP"},
		"CRI-O as documented": {
			files{crio: "", "etc/containers/registries.conf.d/kuik-mesh.conf": allowed}, api.ResultOK, "kuik-mesh.conf",
		},
		"a later file blocks it": {files{
			crio: "", "etc/containers/registries.conf": allowed, "etc/containers/registries.conf.d/z.conf": allowed + "blocked = true",
		}, api.ResultFailed, "z.conf"},
		"CRI-O redirected": {files{
			crio: "", "etc/containers/registries.conf": "[[registry]]\nprefix = \"localhost:7439\"\nlocation = \"x.example\"",
		}, api.ResultFailed, "x.example"},
	} {
		t.Run(name, func(t *testing.T) {
			root := fstest.MapFS{}
			for path, text := range tc.files {
				root[path] = &fstest.MapFile{Data: []byte(text)}
			}
			checks := runtimes.Check(root, "localhost:7439")
			require.Len(t, checks, 1)
			assert.Equal(t, tc.want, checks[0].Result)
			assert.Contains(t, checks[0].Message, tc.says)
			assert.NotContains(t, checks[0].Message, "hidden")
			assert.Equal(t, tc.want == api.ResultOK, checks[0].Cure == "")
		})
	}
	assert.Empty(t, runtimes.Check(fstest.MapFS{}, "localhost:7439"))
}
