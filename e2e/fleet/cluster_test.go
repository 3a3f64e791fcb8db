//go:build e2e

package fleet

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/clientcmd"
	clientapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/controller-runtime/pkg/client"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
)

const (
	chart  = "../../charts/kuik-mesh"
	system = "kuik-system"
	// waitTimeout is far longer than any step takes.
	waitTimeout = time.Minute
)

// Every process has a loopback address of its own, as a pod would, so the ports can be fixed.
const (
	etcdPort, etcdPeerPort, apiPort   = ":12379", ":12380", ":16443"
	statusPort, endpointPort, hubPort = "17438", ":17439", ":17443"
	meshPort                          = ":17440"
)

// lab is what the clusters of one test share.
type lab struct {
	testing.TB
	dir, programs string
	network       int
}

func newLab(t testing.TB) *lab {
	runtimelog.SetLogger(logr.Discard())
	l := &lab{TB: t, dir: mesh.Dir(t), programs: os.Getenv("E2E_PROGRAMS"), network: 1 + mathrand.IntN(250)}
	l.must(run("", "../testbed/cluster", "install"))
	if l.programs == "" {
		l.programs = filepath.Join(l.dir, "bin")
		l.must(run("", "go", "build", "-o", l.programs+"/", "../../cmd/kuik-peer", "../../cmd/kuik-controller"))
	}
	return l
}

func tool(name string) string {
	return filepath.Join(cmp.Or(os.Getenv("TESTBED_TOOLS"), "/opt/kube-testbed"), "bin", name)
}

func run(input string, words ...string) (string, error) {
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Stdin = strings.NewReader(input)
	return proc.Output(netlab.Local(), cmd)
}

func (l *lab) must(output string, err error) string {
	l.Helper()
	require.NoError(l, err)
	return output
}

func (l *lab) start(log string, env []string, words ...string) (*proc.Process, error) {
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Env = append(os.Environ(), env...)
	process, err := proc.Start(netlab.Local(), filepath.Join(l.dir, log+".log"), cmd)
	if err == nil {
		l.Cleanup(process.Kill)
	}
	return process, err
}

// await fails the test unless check comes to return nil.
func await(t testing.TB, check func(context.Context) error) {
	t.Helper()
	require.NoError(t, poll.Until(t.Context(), waitTimeout, check))
}

func together(t testing.TB, steps ...func() error) {
	t.Helper()
	var group errgroup.Group
	for _, step := range steps {
		group.Go(step)
	}
	require.NoError(t, group.Wait())
}

// cluster is one API server, and what runs against it.
type cluster struct {
	client.WithWatch
	lab    *lab
	name   string
	number int
	// kubeconfig is the administrator's.
	kubeconfig  string
	apiServer   *proc.Process
	controllers []*proc.Process
	peers       []*peer
}

func (l *lab) cluster(name string, number int) *cluster {
	return &cluster{lab: l, name: name, number: number}
}

func (c *cluster) address(host int) string {
	return fmt.Sprintf("127.%d.%d.%d", c.lab.network, c.number, host)
}

func (c *cluster) path(name string) string { return filepath.Join(c.lab.dir, c.name+"-"+name) }
func (c *cluster) server() string          { return "https://" + c.address(1) + apiPort }
func (c *cluster) authority() string       { return c.path("certs/apiserver.crt") }

func (c *cluster) writeKubeconfig(name, token string) (string, error) {
	return c.path(name), clientcmd.WriteToFile(clientapi.Config{
		CurrentContext: "it",
		Contexts:       map[string]*clientapi.Context{"it": {Cluster: "it", AuthInfo: "it"}},
		Clusters:       map[string]*clientapi.Cluster{"it": {Server: c.server(), CertificateAuthority: c.authority()}},
		AuthInfos:      map[string]*clientapi.AuthInfo{"it": {Token: token}},
	}, c.path(name))
}

func (c *cluster) writeAccounts() error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return err
	}
	token := rand.Text()
	c.kubeconfig, err = c.writeKubeconfig("admin.conf", token)
	return cmp.Or(err,
		os.WriteFile(c.path("accounts.key"), pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}), 0o600),
		os.WriteFile(c.path("tokens.csv"), []byte(token+",admin,admin,system:masters\n"), 0o600))
}

// boot starts etcd and the API server.
func (c *cluster) boot() error {
	if err := c.writeAccounts(); err != nil {
		return err
	}
	etcd, etcdPeer := "http://"+c.address(1)+etcdPort, "http://"+c.address(1)+etcdPeerPort
	_, err := c.lab.start(c.name+"-etcd", nil, "etcd", "--data-dir", c.path("etcd"), "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
		"--listen-peer-urls", etcdPeer, "--initial-advertise-peer-urls", etcdPeer, "--initial-cluster", "default="+etcdPeer)
	if err != nil {
		return err
	}
	c.apiServer, err = c.lab.start(c.name+"-api", nil, tool("kube-apiserver"), "--etcd-servers", etcd, "--cert-dir", c.path("certs"),
		"--bind-address", c.address(1), "--advertise-address", c.address(1), "--secure-port", apiPort[1:], "--endpoint-reconciler-type", "none",
		"--service-cluster-ip-range", "198.18.1.0/24", "--authorization-mode", "RBAC", "--token-auth-file", c.path("tokens.csv"),
		"--service-account-issuer", "https://kubernetes.default.svc",
		"--service-account-key-file", c.path("accounts.key"), "--service-account-signing-key-file", c.path("accounts.key"))
	if err != nil {
		return err
	}
	err = c.apiServer.AwaitReady(c.lab.Context(), func(context.Context) error {
		time.Sleep(300 * time.Millisecond) // kubectl is not cheap
		_, err := c.kubectl("", "get", "--raw", "/readyz")
		return err
	})
	if err != nil {
		return err
	}
	config, err := clientcmd.BuildConfigFromFlags("", c.kubeconfig)
	if err != nil {
		return err
	}
	config.QPS = -1
	scheme := runtime.NewScheme()
	if err := cmp.Or(clientscheme.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return err
	}
	c.WithWatch, err = client.NewWithWatch(config, client.Options{Scheme: scheme})
	return err
}

func (c *cluster) kubectl(input string, words ...string) (string, error) {
	return run(input, append([]string{tool("kubectl"), "--kubeconfig", c.kubeconfig, "--cache-dir", c.path("cache")}, words...)...)
}

func (c *cluster) apply(text string) error {
	_, err := c.kubectl(text, "apply", "--server-side", "--force-conflicts", "--validate=false", "-f", "-")
	return err
}

// command runs kuik-controller as this cluster's operator.
func (c *cluster) command(words ...string) (string, error) {
	output, err := run("", append([]string{filepath.Join(c.lab.programs, "kuik-controller"), "--kubeconfig", c.kubeconfig}, words...)...)
	return strings.TrimSpace(output), err
}
