package mesh

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
)

// Disk is a small file system that can really be filled.
type Disk struct{ filler string }

func moveDataDir(p *Peer, root string) Disk {
	p.DataDir = filepath.Join(root, "data")
	p.DropFlag("--data-dir")
	p.Flags = append(p.Flags, "--data-dir", p.DataDir)
	return Disk{filler: filepath.Join(root, "filler")}
}

// Fill takes every free block, as another program on the node might.
func (d Disk) Fill() error {
	file, err := os.OpenFile(d.filler, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	for block := make([]byte, 1<<20); err == nil; {
		_, err = file.Write(block)
	}
	if errors.Is(err, syscall.ENOSPC) {
		return nil
	}
	return err
}

// FillTo leaves about so many percent of the disk free.
func (d Disk) FillTo(percentFree float64) error {
	var disk syscall.Statfs_t
	if err := syscall.Statfs(filepath.Dir(d.filler), &disk); err != nil {
		return err
	}
	blocks := float64(disk.Bavail) - percentFree/100*float64(disk.Blocks)
	return os.WriteFile(d.filler, make([]byte, int64(blocks*float64(disk.Bsize))), 0o600)
}

// PercentFree is the figure that the kubelet compares with its eviction threshold.
func (d Disk) PercentFree() (float64, error) {
	var disk syscall.Statfs_t
	err := syscall.Statfs(filepath.Dir(d.filler), &disk)
	return 100 * float64(disk.Bavail) / float64(disk.Blocks), err
}

// Free undoes Fill.
func (d Disk) Free() error { return os.Remove(d.filler) }
