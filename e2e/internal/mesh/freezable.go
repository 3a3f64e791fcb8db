package mesh

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
)

// FreezableDisk is an ext4 file system in memory. Unlike a tmpfs, it can be frozen.
type FreezableDisk struct {
	Disk
	root string
}

// MountFreezableDisk moves the data directory of a peer that has not started yet to a new disk of size bytes. It needs root on Linux.
func MountFreezableDisk(p *Peer, size int64) (FreezableDisk, error) {
	root := p.DataDir
	if err := os.MkdirAll(root, 0o700); err != nil {
		return FreezableDisk{}, err
	}
	image, err := os.CreateTemp("/dev/shm", "kuik-disk-")
	if err != nil {
		return FreezableDisk{}, err
	}
	defer os.Remove(image.Name()) // the loop device keeps it until Unmount
	defer image.Close()
	// Without a journal or reserved blocks, a deleted file's space is free at once, and for everybody.
	err = run("mkfs.ext4", "-q", "-b", "4096", "-m", "0", "-O", "^has_journal", image.Name(), strconv.FormatInt(size/4096, 10))
	if err == nil {
		err = run("mount", "-o", "loop,discard", image.Name(), root)
	}
	if err != nil {
		return FreezableDisk{}, err
	}
	return FreezableDisk{moveDataDir(p, root), root}, nil
}

// Unmount frees the disk once no program uses it.
func (d FreezableDisk) Unmount() error { return run("umount", "--lazy", d.root) }

// Freeze makes every write to the disk hang until thaw is called. Reads go on.
func (d FreezableDisk) Freeze() (thaw func() error, err error) {
	// Not even SIGKILL ends a program that waits for a frozen disk. So a shell
	// thaws it when its input closes, which also happens if this process dies.
	const script = `trap '' INT TERM HUP PIPE; fsfreeze --freeze "$0" || exit; echo; read -r _; fsfreeze --unfreeze "$0"`
	shell := exec.Command("sh", "-c", script, d.root)
	shell.Stderr = os.Stderr
	input, inputErr := shell.StdinPipe()
	output, outputErr := shell.StdoutPipe()
	if err := errors.Join(inputErr, outputErr); err != nil {
		return nil, err
	}
	if err := shell.Start(); err != nil {
		return nil, err
	}
	thaw = func() error { return errors.Join(input.Close(), shell.Wait()) }
	if _, err := bufio.NewReader(output).ReadByte(); err != nil {
		return nil, fmt.Errorf("freezing %s: %w", d.root, errors.Join(err, thaw()))
	}
	return thaw, nil
}

func run(program string, args ...string) error {
	_, err := proc.Output(netlab.Local(), exec.Command(program, args...))
	return err
}
