package proc

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

const cgroupRoot = "/sys/fs/cgroup"

// Cgroup limits the memory of the programs in it, as a container's does. It needs root on Linux, with cgroup v1 or v2.
type Cgroup struct {
	dir string
	// peakFile is the one that has the highest usage so far.
	peakFile string
}

// NewCgroup makes a cgroup whose programs are killed if they need more than limit bytes. Close it once they have ended.
func NewCgroup(limit int64) (*Cgroup, error) {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	// Under v2 a cgroup that has processes cannot pass a controller on to its children, so the new one goes at the top.
	parent := cgroupRoot
	limitFile := "memory.max"
	c := &Cgroup{peakFile: "memory.peak"}
	if v1 := regexp.MustCompile(`(?m)^\d+:memory:(.*)$`).FindSubmatch(own); v1 != nil {
		parent = filepath.Join(cgroupRoot, "memory", string(v1[1]))
		limitFile = "memory.limit_in_bytes"
		c.peakFile = "memory.max_usage_in_bytes"
	}
	c.dir, err = os.MkdirTemp(parent, "kuik-")
	if err != nil {
		return nil, fmt.Errorf("making a cgroup, which needs root on Linux: %w", err)
	}
	if err := os.WriteFile(filepath.Join(c.dir, limitFile), strconv.AppendInt(nil, limit, 10), 0); err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("limiting a cgroup's memory, which needs the memory controller to be enabled in %s: %w", parent, err)
	}
	return c, nil
}

// Command returns a command whose program is in the cgroup from its first instruction, so that all its memory counts.
func (c *Cgroup) Command(program string, arguments ...string) *exec.Cmd {
	words := []string{"-c", `echo $$ >"$0" && exec "$@"`, filepath.Join(c.dir, "cgroup.procs"), program}
	return exec.Command("sh", append(words, arguments...)...)
}

// Peak is the most memory that the cgroup has been charged, in bytes. It includes the kernel's and the page cache.
func (c *Cgroup) Peak() (int64, error) {
	text, err := os.ReadFile(filepath.Join(c.dir, c.peakFile))
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
}

// Close removes the cgroup.
func (c *Cgroup) Close() error { return os.Remove(c.dir) }
