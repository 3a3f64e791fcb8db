package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"slices"
	"text/tabwriter"
)

// row is one figure, with a sample from each run.
type row struct {
	Benchmark string    `json:"benchmark"`
	Name      string    `json:"name"`
	Unit      string    `json:"unit"`
	Samples   []float64 `json:"samples,omitempty"`
	Goal      goal      `json:"goal,omitzero"`
	Skipped   string    `json:"skipped,omitempty"`
}

// goal bounds a row's median. The zero goal is none.
type goal struct {
	AtMost  float64 `json:"atMost,omitempty"`
	AtLeast float64 `json:"atLeast,omitempty"`
}

func (g goal) result(value float64) string {
	text, met := fmt.Sprintf("at most %g", g.AtMost), value <= g.AtMost
	switch {
	case g == goal{}:
		return ""
	case g.AtLeast != 0:
		text, met = fmt.Sprintf("at least %g", g.AtLeast), value >= g.AtLeast
	}
	if !met {
		return text + ": SHORT"
	}
	return text + ": met"
}

type report struct {
	section string
	rows    []*row
}

func (r *report) find(name string) *row {
	i := slices.IndexFunc(r.rows, func(row *row) bool { return row.Benchmark == r.section && row.Name == name })
	if i < 0 {
		i, r.rows = len(r.rows), append(r.rows, &row{Benchmark: r.section, Name: name})
	}
	return r.rows[i]
}

// note adds a sample to a row that has no goal.
func (r *report) note(name string, value float64, unit string) { r.check(name, value, unit, goal{}) }

func (r *report) check(name string, value float64, unit string, g goal) {
	log.Printf("%s: %s: %.3g %s", r.section, name, value, unit)
	row := r.find(name)
	row.Samples, row.Unit, row.Goal = append(row.Samples, value), unit, g
}

func (r *report) skip(name, why string) { r.find(name).Skipped = why }

func (r *report) median(name string) float64 { return median(r.find(name).Samples) }

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func (r *report) print(to io.Writer) error {
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	section := ""
	for _, row := range r.rows {
		if row.Benchmark != section {
			section = row.Benchmark
			fmt.Fprintf(table, "\n%s\tMEDIAN\tSPREAD\tGOAL\n", section)
		}
		if row.Skipped != "" {
			fmt.Fprintf(table, "  %s\tskipped\t\t%s\n", row.Name, row.Skipped)
			continue
		}
		middle, spread := median(row.Samples), "1 run"
		if n := len(row.Samples); n > 1 {
			spread = fmt.Sprintf("%.2f to %.2f, %d runs", slices.Min(row.Samples), slices.Max(row.Samples), n)
		}
		fmt.Fprintf(table, "  %s\t%.2f %s\t%s\t%s\n", row.Name, middle, row.Unit, spread, row.Goal.result(middle))
	}
	return table.Flush()
}

func (r *report) save(file string) error {
	if file == "" {
		return nil
	}
	text, err := json.MarshalIndent(r.rows, "", "  ")
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
		return err
	}
	return os.WriteFile(file, append(text, '\n'), 0o644)
}
