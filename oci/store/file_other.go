//go:build !linux

package store

import (
	"io/fs"
	"os"
)

func startWriteBack(*os.File) {}

func sizeWithoutHoles(info fs.FileInfo) int64 { return info.Size() }
