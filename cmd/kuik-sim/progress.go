package main

import (
	"io"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/kuik-mesh/kuik-mesh/cmd/internal/cli"
)

const (
	// showAfter delays the bar, so that short runs show none.
	showAfter   = 500 * time.Millisecond
	redrawEvery = 100 * time.Millisecond
	barSteps    = 1000
)

// progress draws a one-line progress bar on a terminal, and nothing on other outputs.
type progress struct {
	out    io.Writer
	showAt time.Time
	stage  string
	bar    *progressbar.ProgressBar
}

func newProgress(out io.Writer) *progress {
	if cli.TerminalWidth(out) == 0 {
		return &progress{}
	}
	return &progress{out: out, showAt: time.Now().Add(showAfter)}
}

func (p *progress) set(stage string, done float64) {
	if p.out == nil || time.Now().Before(p.showAt) {
		return
	}
	if p.bar == nil || stage != p.stage {
		p.erase()
		p.stage = stage
		p.bar = progressbar.NewOptions(barSteps,
			progressbar.OptionSetWriter(p.out), progressbar.OptionSetDescription(stage), progressbar.OptionSetWidth(24),
			progressbar.OptionSetPredictTime(false), progressbar.OptionThrottle(redrawEvery),
		)
	}
	// done is an estimate, so the bar never reaches 100%. A failure to draw it does not matter to the run.
	_ = p.bar.Set(int(min(done, 0.99) * barSteps))
}

func (p *progress) erase() {
	if p.bar != nil {
		_, _ = io.WriteString(p.out, "\r\x1b[K")
	}
}
