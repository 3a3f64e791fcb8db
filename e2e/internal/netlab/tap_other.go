//go:build !linux

package netlab

import (
	"errors"
	"os"
)

func openTap(string) (*os.File, error) { return nil, errors.ErrUnsupported }
