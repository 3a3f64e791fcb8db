package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/leave"
)

const restartWarning = `
Warning: a new image name restarts the container, at once and regardless of disruption budgets.
In a pod that never restarts containers, it ends the container. kubectl rollout restart is gentler.`

// podScope picks the pods that the commands dependents and restore work on.
type podScope struct{ namespace, endpoint string }

func (s *podScope) addFlags(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&s.namespace, "namespace", "n", "", "only the pods of this namespace (default: all)")
	cmd.Flags().StringVar(&s.endpoint, "endpoint", "localhost:7439", "host and port that rewritten image names begin with")
}

func (s *podScope) list(cmd *cobra.Command, target *cluster) (client.Client, []leave.Dependent, error) {
	cluster, err := target.connect()
	if err != nil {
		return nil, nil, err
	}
	dependents, err := leave.Dependents(cmd.Context(), cluster, s.namespace, s.endpoint)
	if err == nil {
		printDependents(cmd.OutOrStdout(), dependents)
	}
	return cluster, dependents, err
}

func printDependents(out io.Writer, dependents []leave.Dependent) {
	fmt.Fprintf(out, "Pods that depend on the mesh: %d\n", len(dependents))
	if len(dependents) == 0 {
		return
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nNAMESPACE\tPOD\tTHROUGH")
	for _, dependent := range dependents {
		var parts []string
		for _, move := range dependent.Moves {
			parts = append(parts, move.Container)
		}
		for _, volume := range dependent.Volumes {
			parts = append(parts, "volume "+volume)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", dependent.Namespace, dependent.Name, strings.Join(parts, ", "))
	}
	table.Flush()
}

func dependentsCommand(target *cluster) *cobra.Command {
	var scope podScope
	cmd := &cobra.Command{
		Use: "dependents", Short: "Count and list the pods that have rewritten image names", Args: cobra.NoArgs,
		Example: "  kuik-controller dependents -n shop",
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, _, err := scope.list(cmd, target)
			return err
		},
	}
	scope.addFlags(cmd)
	return cmd
}

func restoreCommand(target *cluster) *cobra.Command {
	var scope podScope
	var confirmed bool
	cmd := &cobra.Command{
		Use: "restore", Short: "Give pods their original image names, which restarts their containers", Args: cobra.NoArgs,
		Example: "  kuik-controller restore          # list them\n  kuik-controller restore --yes    # do it",
		RunE: func(cmd *cobra.Command, _ []string) error {
			cluster, dependents, err := scope.list(cmd, target)
			if err != nil || len(dependents) == 0 {
				return err
			}
			fmt.Fprintln(cmd.ErrOrStderr(), restartWarning)
			if !confirmed {
				return errors.New("nothing was changed; add --yes to go ahead")
			}
			var failures []error
			for _, dependent := range dependents {
				name := dependent.Namespace + "/" + dependent.Name
				switch err := leave.Restore(cmd.Context(), cluster, dependent, scope.endpoint); {
				case err != nil:
					failures = append(failures, fmt.Errorf("%s: %w", name, err))
				case len(dependent.Volumes) > 0:
					failures = append(failures, fmt.Errorf("%s has an image volume, which cannot be changed; recreate the pod", name))
				default:
					fmt.Fprintln(cmd.OutOrStdout(), "restored", name)
				}
			}
			return errors.Join(failures...)
		},
	}
	scope.addFlags(cmd)
	cmd.Flags().BoolVar(&confirmed, "yes", false, "restart the containers")
	return cmd
}

func cleanupCommand(target *cluster) *cobra.Command {
	var removal leave.Removal
	var removeData bool
	cmd := &cobra.Command{
		Use: "cleanup", Args: cobra.NoArgs,
		Short:   "After the uninstall, clear the start-up taint, and delete the generated secrets and, on request, the nodes' data",
		Example: "  kuik-controller cleanup --remove-data --image registry.example/kuik-mesh:v1",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if removeData && removal.Image == "" {
				return errors.New("--remove-data runs a Job on each node; give kuik-mesh's image with --image")
			}
			cluster, err := target.connect()
			if err != nil {
				return err
			}
			cleared, taintErr := leave.ClearTaints(cmd.Context(), cluster)
			fmt.Fprintf(cmd.OutOrStdout(), "Start-up taints cleared: %d\n", cleared)
			deleted, err := leave.DeleteSecrets(cmd.Context(), cluster, removal.Namespace)
			fmt.Fprintf(cmd.OutOrStdout(), "Secrets deleted: %d\n", deleted)
			if err := errors.Join(taintErr, err); err != nil || !removeData {
				return err
			}
			started, err := leave.RemoveData(cmd.Context(), cluster, removal)
			fmt.Fprintf(cmd.OutOrStdout(), "Jobs started: %d. Follow them with: kubectl get jobs -n %s -l %s\n",
				started, removal.Namespace, leave.RemovalLabel)
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&removal.Namespace, "namespace", "n", defaultNamespace, "namespace of the release")
	flags.BoolVar(&removeData, "remove-data", false, "start a Job on each node that empties the data directory")
	flags.StringVar(&removal.Image, "image", "", "kuik-mesh's image, for those Jobs")
	flags.StringSliceVar(&removal.PullSecrets, "image-pull-secret", nil, "pull secret for that image")
	flags.StringVar(&removal.DataPath, "data-path", "/var/lib/kuik-mesh", "the data directory on the nodes")
	return cmd
}

func wipeCommand() *cobra.Command {
	return &cobra.Command{
		Use: "wipe DIRECTORY", Short: "Empty a peer's data directory on this machine, once the peer has stopped", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Minute)
			defer cancel()
			return leave.Wipe(ctx, args[0])
		},
	}
}
