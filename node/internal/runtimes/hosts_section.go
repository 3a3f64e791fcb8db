package runtimes

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// The peer adds one marked section to a hosts.toml. The section itself records all that is needed to
// remove it, so there is no backup that could go stale while the operator edits the rest of the file.
const (
	sectionBegin = "# kuik-mesh: begin. The peer keeps these lines, and removes them when it stops."
	sectionEnd   = "# kuik-mesh: end."
)

var sectionPattern = regexp.MustCompile(`(?s)(?:\r?\n)?# kuik-mesh: begin\.([^\n]*)\n.*?# kuik-mesh: end\.(?:\r?\n)?`)

// creation is what the peer had to create to add the section, as written on the section's first line.
// Every release must recognise these exact words to clean up after another.
type creation string

const (
	madeNothing creation = ""
	madeFile    creation = " It made this file."
	madeDir     creation = " It made this folder."
)

// withoutSection returns the operator's part of a file, and what the peer created for its section.
func withoutSection(text []byte) ([]byte, creation) {
	at := sectionPattern.FindSubmatchIndex(text)
	if at == nil {
		return text, madeNothing
	}
	before := text[:at[0]]
	after := text[at[1]:]
	made := madeNothing
	for _, c := range []creation{madeFile, madeDir} {
		if bytes.Contains(text[at[2]:at[3]], []byte(c)) {
			made = c
		}
	}
	if start := bytes.TrimPrefix(before, []byte(byteOrderMark)); len(start) > 0 && len(after) > 0 && !bytes.HasSuffix(start, []byte("\n")) {
		return slices.Concat(before, []byte("\n"), after), made
	}
	return slices.Concat(before, after), made
}

// withSection adds a section that makes the endpoint the first host. If the file is new, the section also lists
// the directory's certificates, because containerd finds those by itself only while there is no hosts.toml.
func withSection(own []byte, made creation, certificates hostEntry, endpoint string) ([]byte, error) {
	file, err := parseHosts(own)
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(append(file.order, file.Server), func(address string) bool { return leadsTo(address, endpoint) }) {
		return own, nil
	}
	var section strings.Builder
	fmt.Fprintf(&section, "\n%s%s\n", sectionBegin, made)
	if len(own) == 0 {
		var cas, clients []string
		for _, name := range texts(certificates.CA) {
			cas = append(cas, fmt.Sprintf("%q", name))
		}
		for _, pair := range certificates.clientFiles() {
			clients = append(clients, fmt.Sprintf("[%q, %q]", pair[0], pair[1]))
		}
		if cas != nil {
			fmt.Fprintf(&section, "ca = [%s]\n", strings.Join(cas, ", "))
		}
		if clients != nil {
			fmt.Fprintf(&section, "client = [%s]\n", strings.Join(clients, ", "))
		}
	}
	fmt.Fprintf(&section, "[host.%q]\n  capabilities = [\"pull\", \"resolve\"]\n%s\n", "http://"+endpoint, sectionEnd)
	text := slices.Concat(own[:file.firstTable], []byte(section.String()), own[file.firstTable:])
	// Never write a broken file: containerd would only log that, and go on without the operator's settings.
	if _, err := parseHosts(text); err != nil {
		return nil, fmt.Errorf("no host can be added to it as it is written: %w", err)
	}
	return text, nil
}

// addSection registers the endpoint in one registry's directory, and creates the directory if it is missing.
func addSection(root, dir, endpoint string) error {
	name := filepath.Join(root, dir, hostsName)
	files := os.DirFS(root)
	old, err := readFile(files, path.Join(dir, hostsName))
	if err != nil {
		return err
	}
	own, made := withoutSection(old)
	info, err := os.Lstat(name)
	if errors.Is(err, fs.ErrNotExist) {
		made = madeFile
		if os.Mkdir(filepath.Dir(name), 0o755) == nil {
			made = madeDir
		}
	}
	text, err := withSection(own, made, certificatesIn(files, dir), endpoint)
	switch {
	case info != nil && !info.Mode().IsRegular() && (len(old) == 0 || !bytes.Equal(text, old)):
		return errors.New("it is a link, so something else manages it")
	case err != nil:
		return err
	case bytes.Equal(text, old):
		return nil
	}
	return replace(name, old, text)
}

// removeSection removes the peer's section, and any file or directory created for it. It reports whether there was a section.
func removeSection(root, dir string) (bool, error) {
	name := filepath.Join(root, dir, hostsName)
	old, err := readFile(os.DirFS(root), path.Join(dir, hostsName))
	own, made := withoutSection(old)
	switch {
	case err != nil || len(own) == len(old):
		return false, err
	case made == madeNothing || len(own) > 0:
		return true, replace(name, old, own)
	}
	err = os.Remove(name)
	if made == madeDir {
		_ = os.Remove(filepath.Dir(name)) // it stays if somebody has put something in it
	}
	return true, err
}

// replace changes a file atomically, since containerd may read it at any moment.
// It fails if the file no longer has the content old, so that a concurrent edit is not lost.
func replace(name string, old, text []byte) error {
	mode := fs.FileMode(0o644)
	if info, err := os.Stat(name); err == nil {
		mode = info.Mode().Perm()
	}
	file, err := os.CreateTemp(filepath.Dir(name), ".kuik-mesh-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(text)
	if err := errors.Join(err, file.Chmod(mode), file.Sync(), file.Close()); err != nil {
		return err
	}
	if now, _ := os.ReadFile(name); !bytes.Equal(now, old) { // a missing file is an empty one
		return errors.New("it is being edited")
	}
	return os.Rename(file.Name(), name)
}
