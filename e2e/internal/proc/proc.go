// Package proc runs the daemons of a test, logs their output and measures them.
package proc

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
)

// Process is a started daemon. On Linux it does not outlive the process that started it.
type Process struct {
	cmd  *exec.Cmd
	log  string
	done chan struct{}
	exit error // set before done is closed
}

// Start runs cmd on a host, appending its output to the file log.
func Start(host *netlab.Host, log string, cmd *exec.Cmd) (*Process, error) {
	output, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer output.Close()
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = output, output, diesWithParent()
	if err := host.Do(cmd.Start); err != nil {
		return nil, err
	}
	p := &Process{cmd: cmd, log: log, done: make(chan struct{})}
	go func() {
		p.exit = cmd.Wait()
		close(p.done)
	}()
	return p, nil
}

// AwaitReady polls ready, and fails early, with the end of the log, if the process exits.
func (p *Process) AwaitReady(ctx context.Context, ready func(context.Context) error) error {
	err := poll.Until(ctx, time.Minute, func(ctx context.Context) error {
		if !p.Running() {
			return fmt.Errorf("%w: %s", poll.ErrPermanent, p.cmd.ProcessState)
		}
		return ready(ctx)
	})
	if err != nil {
		p.Kill()
		return fmt.Errorf("%s did not start: %w\n%s", filepath.Base(p.cmd.Path), err, Tail(p.log, 10))
	}
	return nil
}

// Running reports whether the process has yet to exit.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Signal sends a signal.
func (p *Process) Signal(signal syscall.Signal) error { return p.cmd.Process.Signal(signal) }

// Kill ends the process at once, if it still runs.
func (p *Process) Kill() {
	_ = p.Signal(syscall.SIGKILL) // fails only when it has exited
	<-p.done
}

// Wait returns nil once the process has exited with status 0. Past the limit it kills it.
func (p *Process) Wait(limit time.Duration) error {
	select {
	case <-p.done:
		return p.exit
	case <-time.After(limit):
		p.Kill()
		return fmt.Errorf("%s still ran after %v", filepath.Base(p.cmd.Path), limit)
	}
}

// Output runs a command to its end on a host. An error includes what it printed.
func Output(host *netlab.Host, cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr, cmd.WaitDelay = &stdout, &stderr, diesWithParent(), time.Second
	err := host.Do(cmd.Start)
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		return stdout.String(), fmt.Errorf("%s: %w\n%s\n%s", filepath.Base(cmd.Path), err, lastLines(stdout.String(), 10),
			lastLines(stderr.String(), 30))
	}
	return stdout.String(), nil
}

// Tail returns the last lines of a log file.
func Tail(log string, lines int) string {
	text, err := os.ReadFile(log)
	if err != nil {
		return err.Error()
	}
	return lastLines(string(text), lines)
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
