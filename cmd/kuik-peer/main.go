// Command kuik-peer runs one peer of a kuik-mesh, and reports on a running one.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/kuik-mesh/kuik-mesh/cmd/internal/cli"
)

// version is stamped in by the linker.
var version = ""

func main() {
	err := cli.Execute(rootCommand())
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
		Example: "  kuik-peer status\n  kuik-peer doctor nginx:1.27",
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if err := cmp.Or(applyEnvironment(cmd.Flags()), cmd.ValidateRequiredFlags()); err != nil {
				return cli.Misuse(cmd, "%w", err)
			}
			return nil
		},
	}
	root.AddCommand(serveCommand(), unregisterCommand(), probeCommand())
	for _, newCommand := range []func(*remoteFlags) *cobra.Command{
		statusCommand, imagesCommand, doctorCommand, pullCommand, unpinCommand, evictCommand, drainCommand,
		exportCommand, importCommand, tokenCommand, versionCommand,
	} {
		remote := &remoteFlags{}
		cmd := newCommand(remote)
		remote.add(cmd.Flags())
		root.AddCommand(cmd)
	}
	completeChoices(root)
	return cli.Root(root)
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

func versionCommand(remote *remoteFlags) *cobra.Command {
	return &cobra.Command{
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
}
