package main

import (
	"io"
	"os"

	"golang.org/x/term"
)

// colour is an ANSI SGR (select graphic rendition) code.
type colour string

const (
	red    colour = "1;31"
	green  colour = "32"
	yellow colour = "33"
	faint  colour = "2"
)

// terminalWidth is 0 unless out is a terminal that can redraw a line.
func terminalWidth(out io.Writer) int {
	const usual = 80
	file, isFile := out.(*os.File)
	if !isFile || !term.IsTerminal(int(file.Fd())) || os.Getenv("TERM") == "dumb" {
		return 0
	}
	if width, _, err := term.GetSize(int(file.Fd())); err == nil && width > 0 {
		return width
	}
	return usual
}

// paint makes text plain, and colours it if out is a terminal. The text must be understandable without the colour.
func paint(out io.Writer, c colour, text string) string {
	text = plain(text)
	if terminalWidth(out) == 0 || os.Getenv("NO_COLOR") != "" {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}
