package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kuik-mesh/kuik-mesh/cmd/internal/cli"
	"github.com/kuik-mesh/kuik-mesh/sim"
	"github.com/kuik-mesh/kuik-mesh/sim/report"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

const (
	maxSweepRuns   = 200_000
	maxSweepValues = 100
)

func sweepCommand() *cobra.Command {
	sweep := sim.Sweep{Replicas: []int{1, 2, 3, 4, 5}, Target: 0.95, Confidence: 0.95}
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "sweep FILE",
		Short: "Find the smallest replication factor that survives a scenario",
		Long: "Run a scenario over many seeds for each replication factor and node count, and recommend the smallest factor\n" +
			"that meets the target. A run survives if no pull fails and no image is ever without a replica on a running node.\n" +
			"With --nodes alone, the factor stays the file's. Images with a factor of their own keep it.",
		Example: "  kuik-sim sweep spot-churn\n  kuik-sim sweep mine.yaml --replicas 2-4 --target 99%\n" +
			"  kuik-sim sweep mine.yaml --nodes 50,200,1000 --seeds 10",
		Args: oneScenario,
		RunE: func(cmd *cobra.Command, args []string) error {
			changed := cmd.Flags().Changed
			if changed("nodes") && !changed("replicas") {
				sweep.Replicas = nil
			}
			if !changed("seeds") {
				sweep.Seeds = sim.SeedsNeeded(sweep.Target, sweep.Confidence)
			}
			settings := max(len(sweep.Replicas), 1) * max(len(sweep.Nodes), 1)
			if sweep.Seeds < 1 {
				return cli.Misuse(cmd, "--seeds takes a whole number from 1")
			}
			if sweep.Seeds > maxSweepRuns/settings {
				return cli.Misuse(cmd, "%d seeds for each of %d settings pass the limit of %d runs; lower --target or --seeds",
					sweep.Seeds, settings, maxSweepRuns)
			}
			s, err := load(cmd, args[0])
			if err != nil {
				return err
			}
			bar := newProgress(cmd.ErrOrStderr())
			sweep.Progress = func(done float64) { bar.set(fmt.Sprint(settings*sweep.Seeds, " runs"), done) }
			result, err := sweep.Run(cmd.Context(), s)
			bar.erase()
			if err != nil {
				return err
			}
			if asJSON {
				return cli.PrintJSON(cmd.OutOrStdout(), result)
			}
			return report.Sweep(cmd.OutOrStdout(), result)
		},
	}
	flags := cmd.Flags()
	flags.Var(numbersValue{&sweep.Replicas}, "replicas", "the factors to try, such as 1-5 or 2,3")
	flags.Var(numbersValue{&sweep.Nodes}, "nodes", "the node counts to try, such as 50,200,1000; the zones keep their proportions")
	flags.Var(shareValue{&sweep.Target}, "target", "the share of runs that must survive")
	flags.Var(shareValue{&sweep.Confidence}, "confidence", "how sure of that to be")
	flags.IntVar(&sweep.Seeds, "seeds", 0, "runs for each setting (default: the fewest that can show the target)")
	flags.Uint64Var(&sweep.FirstSeed, "seed", 1, "the first seed")
	flags.BoolVar(&asJSON, "json", false, "print the result as JSON")
	return cmd
}

// numbersValue is a flag that takes comma-separated numbers and ranges.
type numbersValue struct{ numbers *[]int }

func (v numbersValue) Type() string { return "list" }

func (v numbersValue) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(*v.numbers), "[]"), " ", ",")
}

func (v numbersValue) Set(text string) error {
	var all []int
	for item := range strings.SplitSeq(text, ",") {
		first, last, isRange := strings.Cut(strings.Replace(item, "..", "-", 1), "-")
		first = strings.TrimSpace(first)
		if !isRange {
			last = first
		}
		from, fromErr := strconv.Atoi(first)
		to, toErr := strconv.Atoi(strings.TrimSpace(last))
		switch {
		case fromErr != nil || toErr != nil || from < 1 || to < from || to >= scenario.All || first[0] == '0':
			return fmt.Errorf("%q is no number from 1 or rising range; write them like 1-5 or 50,200,1000", item)
		case len(all)+to-from >= maxSweepValues:
			return fmt.Errorf("the limit is %d values; list some, like 50,200,1000", maxSweepValues)
		}
		for n := from; n <= to; n++ {
			all = append(all, n)
		}
	}
	slices.Sort(all)
	*v.numbers = slices.Compact(all)
	return nil
}

// shareValue is a flag that takes a fraction, written as 99%, 0.99 or 99.
type shareValue struct{ share *float64 }

func (v shareValue) Type() string   { return "share" }
func (v shareValue) String() string { return fmt.Sprintf("%g%%", *v.share*100) }

func (v shareValue) Set(text string) error {
	digits, isPercent := strings.CutSuffix(strings.TrimSpace(text), "%")
	share, err := strconv.ParseFloat(strings.TrimSpace(digits), 64)
	if isPercent || share > 1 {
		share /= 100
	}
	if err != nil || !(share >= 0.5 && share <= 0.999999) {
		return errors.New("give a share from 50% to under 100%, such as 99%; no number of runs can show 100%")
	}
	*v.share = share
	return nil
}
