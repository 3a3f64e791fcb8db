// Command kuik-peer runs one peer of a kuik-mesh, and reports on a running one.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"
)

// version is stamped in by the linker.
var version = ""

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	err := rootCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		if !errors.Is(err, errReported) {
			fmt.Fprintln(os.Stderr, "kuik-peer:", plain(err.Error()))
		}
		os.Exit(exitCode(err))
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "kuik-peer",
		Short: "A peer-to-peer cache that keeps container images available",
		Long: "A peer-to-peer cache that keeps container images available.\n\n" +
			"Each flag can also be set in the environment: --data-dir is KUIK_DATA_DIR.\n\n" + exitCodesHelp,
		Example:       "  kuik-peer status\n  kuik-peer doctor nginx:1.27",
		SilenceUsage:  true,
		SilenceErrors: true,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return nil
			}
			if similar := cmd.SuggestionsFor(args[0]); len(similar) > 0 {
				return fmt.Errorf("there is no command %q, but there is %q", args[0], similar[0])
			}
			return fmt.Errorf("there is no command %q", args[0])
		},
		SuggestionsMinimumDistance: 2,
		RunE:                       func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if err := cmp.Or(applyEnvironment(cmd.Flags()), cmd.ValidateRequiredFlags()); err != nil {
				return misuse(cmd, "%w", err)
			}
			return nil
		},
	}
	root.AddCommand(
		serveCommand(), statusCommand(), imagesCommand(), doctorCommand(), pullCommand(), unpinCommand(), evictCommand(), drainCommand(),
		exportCommand(), importCommand(), unregisterCommand(), tokenCommand(), probeCommand(), versionCommand(),
	)
	markMisuse(root)
	completeChoices(root)
	return root
}

func release() string {
	if version != "" {
		return version
	}
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" && build.Main.Version != "(devel)" {
		return build.Main.Version
	}
	return "devel"
}

func versionCommand() *cobra.Command {
	var remote remoteFlags
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Print this program's version",
		Example: "  kuik-peer version -o json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			about := struct {
				Version  string `json:"version"`
				Go       string `json:"go"`
				Platform string `json:"platform"`
			}{release(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
			return report(cmd, remote, about, fmt.Sprintln("kuik-peer", about.Version, about.Go, about.Platform))
		},
	}
	remote.add(cmd.Flags())
	return cmd
}
