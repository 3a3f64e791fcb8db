package login

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"time"
)

const (
	maxRunning = 8
	maxOutput  = 1 << 20
)

var programName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.+-]*$`)

type command struct {
	path      string
	args, env []string
	input     io.Reader
}

// runner bounds the number, time and output of credential programs.
type runner struct {
	slots   chan struct{}
	timeout time.Duration
	now     func() time.Time
}

// newRunner returns a runner with the same timeout as the kubelet's.
func newRunner() *runner {
	return &runner{slots: make(chan struct{}, maxRunning), timeout: time.Minute, now: time.Now}
}

// run returns standard output, also on failure. Errors quote only standard error.
func (r *runner) run(c command) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), r.timeout)
	defer cancel()
	select {
	case r.slots <- struct{}{}:
		defer func() { <-r.slots }()
	case <-ctx.Done():
		return nil, fmt.Errorf("%d other credential programs kept it waiting for %s", maxRunning, r.timeout)
	}
	var stdout, stderr cappedBuffer
	process := exec.CommandContext(ctx, c.path, c.args...)
	process.Env = append(os.Environ(), c.env...)
	process.Stdin = c.input
	process.Stdout, process.Stderr = &stdout, &stderr
	process.WaitDelay = time.Second // a child of the program may hold the pipes open
	err := process.Run()
	switch {
	case stdout.overflowed:
		return nil, fmt.Errorf("it printed more than %d bytes", maxOutput)
	case err == nil || errors.Is(err, exec.ErrWaitDelay):
		return stdout.data, nil
	case ctx.Err() != nil:
		return nil, fmt.Errorf("it did not finish in %s", r.timeout)
	case len(stderr.data) > 0:
		return stdout.data, fmt.Errorf("%w: %s", err, excerpt(stderr.data))
	default:
		return stdout.data, err
	}
}

// excerpt quotes the last line of output, where programs put the reason for stopping.
func excerpt(output []byte) string {
	text := strings.TrimSpace(string(output))
	return fmt.Sprintf("%.300q", text[strings.LastIndexByte(text, '\n')+1:])
}

// cappedBuffer is a writer that fails after maxOutput bytes.
type cappedBuffer struct {
	data       []byte
	overflowed bool
}

func (b *cappedBuffer) Write(p []byte) (int, error) {
	if len(b.data)+len(p) > maxOutput {
		b.overflowed = true
		return 0, io.ErrShortWrite
	}
	b.data = append(b.data, p...)
	return len(p), nil
}
