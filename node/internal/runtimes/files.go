package runtimes

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

const (
	maxFileSize   = 1 << 20
	byteOrderMark = "\ufeff"
)

// exists reports whether a file exists. One that this process may not access counts as existing.
func exists(root fs.FS, name string) bool {
	_, err := fs.Stat(root, name)
	return err == nil || errors.Is(err, fs.ErrPermission)
}

// readTOML decodes a TOML file. It leaves into unchanged if the file does not exist.
func readTOML[T any](root fs.FS, name string, into *T) error {
	text, err := readFile(root, name)
	if err != nil {
		return err
	}
	return decodeTOML(text, into)
}

// readFile reads a file of up to maxFileSize bytes. It treats a missing file as empty.
func readFile(root fs.FS, name string) ([]byte, error) {
	file, err := root.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(text) > maxFileSize {
		return nil, fmt.Errorf("it has more than %d bytes", maxFileSize)
	}
	return text, err
}

// relative converts an absolute path on the node to the form that an fs.FS takes.
func relative(name string) string { return cmp.Or(strings.TrimPrefix(path.Join("/", name), "/"), ".") }

func decodeTOML[T any](text []byte, into *T) error {
	err := toml.Unmarshal(bytes.TrimPrefix(text, []byte(byteOrderMark)), into)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := syntax.Position()
		return fmt.Errorf("line %d: %w", line, err)
	}
	return err
}
