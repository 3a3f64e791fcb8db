package login

import (
	"bytes"
	"errors"
	"io/fs"
	"log/slog"
	"slices"
	"sync"

	"github.com/kuik-mesh/kuik-mesh/oci/internal/textfile"
)

type file struct {
	path string
	text []byte
}

func readFiles(paths ...string) ([]file, error) {
	var files []file
	for _, path := range paths {
		text, err := textfile.Read(path)
		if err != nil {
			return nil, err
		}
		files = append(files, file{path, text})
	}
	return files, nil
}

// watched is a value parsed from files that may change. It compares their
// content at each use: they are small, and neither timestamps nor notifications
// are reliable on every kind of volume.
type watched[T any] struct {
	log   *slog.Logger
	read  func() ([]file, error)
	parse func([]file) (T, error)

	mu          sync.Mutex
	parsed      []file
	value       T
	lastWarning string // so that the same error is logged only once
}

func watch[T any](log *slog.Logger, read func() ([]file, error), parse func([]file) (T, error)) (*watched[T], error) {
	w := &watched[T]{log: log, read: read, parse: parse}
	return w, w.reload()
}

func (w *watched[T]) current() T {
	w.mu.Lock()
	defer w.mu.Unlock()
	err := w.reload()
	if err == nil {
		w.lastWarning = ""
	} else if err.Error() != w.lastWarning {
		w.lastWarning = err.Error()
		if w.parsed == nil {
			w.log.Warn("credentials are gone", "reason", err)
		} else {
			w.log.Warn("credentials cannot be reloaded; keeping the last good ones", "reason", err)
		}
	}
	return w.value
}

func (w *watched[T]) reload() error {
	files, err := w.read()
	if errors.Is(err, fs.ErrNotExist) { // removing the file revokes its credentials
		var none T
		w.value = none
		w.parsed = nil
	}
	sameFile := func(a, b file) bool { return a.path == b.path && bytes.Equal(a.text, b.text) }
	if err != nil || slices.EqualFunc(files, w.parsed, sameFile) {
		return err
	}
	value, err := w.parse(files)
	if err == nil {
		w.value = value
		w.parsed = files
	}
	return err
}
