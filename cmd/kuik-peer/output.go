package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/kuik-mesh/kuik-mesh/cmd/internal/cli"
)

// report prints a command's result: value with -o json, and otherwise text.
func report[T any](cmd *cobra.Command, flags *remoteFlags, value T, text string) error {
	if flags.json() {
		return cli.PrintJSON(cmd.OutOrStdout(), value)
	}
	_, err := io.WriteString(cmd.OutOrStdout(), text)
	return err
}

// plain replaces control characters, so that text from registries and other peers cannot send commands to the terminal.
func plain(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) || r == '\n' {
			return r
		}
		return unicode.ReplacementChar
	}, text)
}

// oneLine is plain with newlines replaced too, so that such text cannot look like a line of our own output.
func oneLine(text string) string { return plain(strings.ReplaceAll(text, "\n", " ")) }

// few joins the first few names, and says how many more there are.
func few(names []string) string {
	const shown = 5
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}

func counted(n int, thing string) string { return english.Plural(n, thing, "") }

func tableText(rows [][]string) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = oneLine(cell)
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	_ = table.Flush() // a Builder never fails
	return text.String()
}

func bytesText(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }
