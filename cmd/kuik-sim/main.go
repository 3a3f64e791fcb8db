// Command kuik-sim simulates a mesh, to try a topology before building it.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/kuik-mesh/kuik-mesh/cmd/internal/cli"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

// version is stamped in by the linker.
var version = ""

const (
	exitFailed = 1
	exitUsage  = 2
)

func main() {
	err := cli.Execute(rootCommand())
	if err == nil {
		return
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		fmt.Fprintln(os.Stderr, "kuik-sim:", line)
	}
	if _, misused := errors.AsType[cli.UsageError](err); misused {
		os.Exit(exitUsage)
	}
	os.Exit(exitFailed)
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "kuik-sim",
		Short: "Try a kuik-mesh topology before building it",
		Long: "Try a kuik-mesh topology before building it. The peers' own rules run on a simulated network.\n\n" +
			"The exit code is 0 even if simulated pulls fail, 1 for a bad scenario, and 2 for a wrong command line.",
		Example: "  kuik-sim run zone-outage --report outage.html\n" +
			"  kuik-sim examples zone-outage > mine.yaml\n  kuik-sim sweep mine.yaml",
		Version: cmp.Or(version, "devel"),
	}
	root.AddCommand(runCommand(), sweepCommand(), examplesCommand(), snapshotCommand(), &cobra.Command{
		Use: "version", Short: "Print this program's version", Args: atMost(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), "kuik-sim", root.Version, runtime.Version(), runtime.GOOS+"/"+runtime.GOARCH)
			return err
		},
	})
	return cli.Root(root)
}

func atMost(n int) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) > n {
			return fmt.Errorf("%q is one argument too many", args[n])
		}
		return nil
	}
}

func oneScenario(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return fmt.Errorf("give a scenario's file, or one of %s", strings.Join(scenario.Examples(), ", "))
	}
	return atMost(1)(cmd, args)
}

// load parses the named file, or standard input for "-". If no such file exists, it parses the example of that name.
func load(cmd *cobra.Command, name string) (*scenario.Scenario, error) {
	if name == "-" {
		return scenario.Parse("stdin", cmd.InOrStdin())
	}
	file, err := os.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		if slices.Contains(scenario.Examples(), name) {
			return parseExample(name)
		}
		return nil, fmt.Errorf("there is no file %q; give a scenario's file, or one of %s", name, strings.Join(scenario.Examples(), ", "))
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return scenario.Parse(name, file)
}

func parseExample(name string) (*scenario.Scenario, error) {
	text, err := scenario.Example(name)
	if err != nil {
		return nil, err
	}
	return scenario.Parse(name, strings.NewReader(text))
}

func examplesCommand() *cobra.Command {
	return &cobra.Command{
		Use:       "examples [NAME]",
		Short:     "List the ready-made scenarios, or print one to edit",
		Example:   "  kuik-sim examples\n  kuik-sim examples edge-site > mine.yaml",
		Args:      atMost(1),
		ValidArgs: scenario.Examples(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				text, err := scenario.Example(args[0])
				if err == nil {
					_, err = io.WriteString(cmd.OutOrStdout(), text)
				}
				return err
			}
			table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
			for _, name := range scenario.Examples() {
				s, err := parseExample(name)
				if err != nil {
					return err
				}
				fmt.Fprintf(table, "%s\t%s\n", name, s.Title)
			}
			return table.Flush()
		},
	}
}
