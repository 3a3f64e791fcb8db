package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet"
)

func addFleetFlags(flags *pflag.FlagSet, config *controller.Config) {
	hub, member := &config.Hub, &config.Member
	member.Version = version
	flags.StringVar(&hub.Listen, "hub-listen", "", "address for members, which makes this cluster a hub")
	flags.StringSliceVar(&hub.Namespaces, "hub-namespace", nil, "namespace whose ImageSets may be placed; repeatable")
	flags.DurationVar(&hub.Heartbeat, "hub-heartbeat", 10*time.Second, "how often members report")
	flags.StringVar(&member.Hub, "member-hub", "", "HOST:PORT of a hub, which makes this cluster its member")
	flags.StringVar(&member.Name, "member-name", "", "this cluster's name on the hub")
	flags.StringToStringVar(&member.Labels, "member-label", nil, "KEY=VALUE that it joins with; repeatable")
	flags.StringVar(&member.Mode, "member-mode", "Pull", "Pull or Push")
	flags.StringArrayVar(&member.AllowedImages, "member-allow-image", nil,
		"regular expression for the repositories that the hub may place; repeatable (default: any)")
	flags.StringSliceVar(&member.AllowedNamespaces, "member-allow-namespace", nil,
		"namespace that the hub may place sets in; repeatable (default: any)")
}

func fleetCommand(target *cluster) *cobra.Command {
	var release client.ObjectKey
	cmd := &cobra.Command{
		Use: "fleet", Short: "Join clusters to a hub", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.PersistentFlags().StringVarP(&release.Namespace, "namespace", "n", defaultNamespace, "namespace of the release")
	cmd.PersistentFlags().StringVar(&release.Name, "name", "kuik-mesh", "prefix of the names of the release's objects")
	cmd.AddCommand(tokenCommand(target, &release), kubeconfigCommand(target, &release))
	return cmd
}

func tokenCommand(target *cluster, release *client.ObjectKey) *cobra.Command {
	var invitation fleet.Invitation
	cmd := &cobra.Command{
		Use: "token", Short: "On a hub: print a token with which one cluster can ask to join", Args: cobra.NoArgs,
		Example: "  kuik-controller fleet token --cluster paris --label region=eu",
		RunE: func(cmd *cobra.Command, _ []string) error {
			cluster, err := target.connect()
			if err != nil {
				return err
			}
			token, err := fleet.Invite(cmd.Context(), cluster, *release, invitation)
			if err == nil {
				fmt.Fprintln(cmd.OutOrStdout(), token)
			}
			return err
		},
	}
	cmd.Flags().DurationVar(&invitation.Life, "ttl", time.Hour, "how long the token works")
	cmd.Flags().StringVar(&invitation.Cluster, "cluster", "", "the only name that may join with it (default: any that is free)")
	cmd.Flags().StringToStringVar(&invitation.Labels, "label", nil, "KEY=VALUE for the member, whatever it asks for; repeatable")
	return cmd
}

func kubeconfigCommand(target *cluster, release *client.ObjectKey) *cobra.Command {
	return &cobra.Command{
		Use: "kubeconfig SERVER", Short: "On a member in push mode: print the kubeconfig for its hub", Args: cobra.ExactArgs(1),
		Long:    "Print a kubeconfig that allows only writing the hub's ImageSets. SERVER is this cluster's API server, as the hub reaches it.",
		Example: "  kuik-controller fleet kubeconfig https://berlin.example:6443",
		RunE: func(cmd *cobra.Command, args []string) error {
			cluster, err := target.connect()
			if err != nil {
				return err
			}
			text, err := fleet.Kubeconfig(cmd.Context(), cluster, *release, strings.TrimSpace(args[0]))
			if err == nil {
				_, err = cmd.OutOrStdout().Write(text)
			}
			return err
		},
	}
}
