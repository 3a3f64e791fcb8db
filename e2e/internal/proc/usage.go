package proc

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// Usage is what a running process has cost so far. Memory is in bytes.
type Usage struct {
	CPU                    time.Duration
	Resident, PeakResident int64
}

// Usage reads the process's cost from Linux's /proc.
func (p *Process) Usage() (Usage, error) { return UsageOf(p.cmd.Process.Pid) }

// UsageOf is Usage for any process.
func UsageOf(pid int) (Usage, error) {
	directory := fmt.Sprintf("/proc/%d", pid)
	status, err := os.ReadFile(directory + "/status")
	if err != nil {
		return Usage{}, err
	}
	var usage Usage
	for field, into := range map[string]*int64{"VmRSS:": &usage.Resident, "VmHWM:": &usage.PeakResident} {
		_, value, _ := strings.Cut(string(status), field)
		if _, err := fmt.Sscan(value, into); err != nil {
			return Usage{}, fmt.Errorf("%s/status has no %s %w", directory, field, err)
		}
		*into <<= 10
	}
	// The scheduler's counts are in nanoseconds; those in stat are too coarse for an idle process.
	threads, err := filepath.Glob(directory + "/task/*/schedstat")
	if err != nil || len(threads) == 0 {
		return Usage{}, fmt.Errorf("%s has no scheduler statistics", directory)
	}
	for _, thread := range threads {
		var ran time.Duration
		text, err := os.ReadFile(thread)
		if err != nil {
			continue // the thread has ended
		}
		if _, err := fmt.Sscan(string(text), &ran); err != nil {
			return Usage{}, fmt.Errorf("%s: %w", thread, err)
		}
		usage.CPU += ran
	}
	return usage, nil
}

// ResetPeak makes Usage.PeakResident start again from what is resident now.
func (p *Process) ResetPeak() error {
	const resetPeak = "5" // see proc_pid_clear_refs(5)
	return os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", p.cmd.Process.Pid), []byte(resetPeak), 0)
}
