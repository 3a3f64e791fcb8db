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

// Free undoes Fill.
func (d Disk) Free() error { return os.Remove(d.filler) }
