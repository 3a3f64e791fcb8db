package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kuik-mesh/kuik-mesh/cmd/internal/cli"
	"github.com/kuik-mesh/kuik-mesh/sim"
	"github.com/kuik-mesh/kuik-mesh/sim/report"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

func runCommand() *cobra.Command {
	var options sim.Options
	var asJSON bool
	var page string
	var replicas, nodes int
	cmd := &cobra.Command{
		Use:   "run FILE",
		Short: "Simulate a scenario",
		Long: "Simulate a scenario. FILE may also be - for standard input, or the name of an example.\n" +
			"The same file and seed give the same output.",
		Example: "  kuik-sim run kraken\n  kuik-sim run mine.yaml --seed 7 --compare\n  kuik-sim run mine.yaml --report mine.html",
		Args:    oneScenario,
		RunE: func(cmd *cobra.Command, args []string) error {
			s, err := load(cmd, args[0])
			if err == nil {
				s, err = override(cmd, s, nodes, replicas)
			}
			if err == nil && cmd.Flags().Changed("report") {
				err = checkPage(cmd, page, args[0])
			}
			if err != nil {
				return err
			}
			options.Trace = page != ""
			if !cmd.Flags().Changed("compare") {
				options.Compare = options.Trace
			}
			bar := newProgress(cmd.ErrOrStderr())
			options.Progress = bar.set
			result, err := sim.Run(cmd.Context(), s, options)
			bar.erase()
			if err != nil {
				return err
			}
			if asJSON {
				err = cli.PrintJSON(cmd.OutOrStdout(), result)
			} else {
				err = report.Text(cmd.OutOrStdout(), result)
			}
			if page != "" {
				err = errors.Join(err, writePage(page, result))
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.Uint64Var(&options.Seed, "seed", 1, "decides placement, and which nodes pull and die")
	flags.BoolVar(&asJSON, "json", false, "print the result as JSON")
	flags.StringVar(&page, "report", "", "also write an HTML page with charts to this `file`")
	flags.BoolVar(&options.Compare, "compare", false, "also run models of the alternatives (on by default with --report)")
	flags.IntVar(&replicas, "replicas", 0, "use this replication factor in place of the file's")
	flags.IntVar(&nodes, "nodes", 0, "scale the zones to this many nodes in all")
	return cmd
}

func override(cmd *cobra.Command, s *scenario.Scenario, nodes, replicas int) (_ *scenario.Scenario, err error) {
	scale := cmd.Flags().Changed("nodes")
	replicate := cmd.Flags().Changed("replicas")
	if scale && (nodes < 1 || nodes >= scenario.All) || replicate && (replicas < 1 || replicas >= scenario.All) {
		return nil, cli.Misuse(cmd, "--nodes and --replicas take a whole number from 1")
	}
	if scale {
		s, err = s.WithNodes(nodes)
	}
	if replicate && err == nil {
		s, err = s.WithReplicas(replicas)
	}
	return s, err
}

// checkPage rejects, before a long run starts, a report path that cannot be written or would overwrite a scenario.
func checkPage(cmd *cobra.Command, page, source string) error {
	target, err := os.Stat(page)
	input, inputErr := os.Stat(source)
	switch extension := strings.ToLower(filepath.Ext(page)); {
	case page == "" || strings.HasPrefix(page, "-"):
		return cli.Misuse(cmd, "--report needs a file's name, such as report.html")
	case err == nil && target.IsDir():
		return cli.Misuse(cmd, "--report %q is a directory; give a file's name, such as report.html", page)
	case err == nil && (extension == ".yaml" || extension == ".yml" || inputErr == nil && os.SameFile(target, input)):
		return cli.Misuse(cmd, "--report %q would overwrite a scenario; give another name, such as report.html", page)
	case errors.Is(err, fs.ErrNotExist):
		if _, err := os.Stat(filepath.Dir(page)); err != nil {
			return fmt.Errorf("--report: there is no directory %q; create it first", filepath.Dir(page))
		}
	case err != nil:
		return fmt.Errorf("--report: %w", err)
	}
	return nil
}

func writePage(path string, result *sim.Result) error {
	page, err := report.HTML(result)
	if err == nil {
		err = os.WriteFile(path, page, 0o644)
	}
	if err != nil {
		return fmt.Errorf("writing the report: %w", err)
	}
	return nil
}
