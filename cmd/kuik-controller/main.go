// Command kuik-controller runs the webhook and the controller, and has the commands for uninstalling and for fleets.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"
)

// version is set by the linker.
var version = "dev"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := rootCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "kuik-controller:", err)
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use: "kuik-controller", Short: "The Kubernetes side of kuik-mesh",
		SilenceUsage: true, SilenceErrors: true,
	}
	target := &cluster{}
	root.PersistentFlags().StringVar(&target.kubeconfig, "kubeconfig", "",
		"kubeconfig file (default: as kubectl, else the pod's service account)")
	root.PersistentFlags().StringVar(&target.context, "context", "", "context of the kubeconfig file")
	root.AddCommand(
		serveCommand(target), awaitCommand(target), fleetCommand(target),
		dependentsCommand(target), restoreCommand(target), cleanupCommand(target), wipeCommand(),
		&cobra.Command{
			Use: "version", Short: "Print the version", Args: cobra.NoArgs,
			Run: func(cmd *cobra.Command, _ []string) { fmt.Fprintln(cmd.OutOrStdout(), version) },
		},
	)
	return root
}

// cluster is the Kubernetes cluster that the flags select.
type cluster struct{ kubeconfig, context string }

func (c *cluster) config() (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = c.kubeconfig
	overrides := &clientcmd.ConfigOverrides{CurrentContext: c.context}
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("finding the cluster: %w; give --kubeconfig or set KUBECONFIG", err)
	}
	config.UserAgent = "kuik-controller/" + version
	config.QPS, config.Burst = 100, 200
	return config, nil
}

// connect returns a client for a short command.
func (c *cluster) connect() (client.Client, error) {
	config, err := c.config()
	if err != nil {
		return nil, err
	}
	runtimelog.SetLogger(logr.Discard())
	config.Timeout = requestTimeout
	return client.New(config, client.Options{})
}
