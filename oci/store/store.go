// Package store keeps content on disk under its digest.
//
// A blob becomes visible only after its digest is verified and its file is synced and renamed, so a crash at any moment
// leaves it either complete or absent. A second file holds the checksums of its chunks, and no byte is returned before
// its chunk has been checked. An unfinished blob can be read while it is written, and resumes where it stopped.
//
// A disk that hangs holds up only the calls that write to it or read an unfinished blob.
package store

import (
	"cmp"
	_ "crypto/sha256" // go-digest needs the hashes linked in
	_ "crypto/sha512"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
)

// The classes of error that callers act on.
var (
	errNotFound = errors.New("not in the store")
	ErrDamaged  = errors.New("the stored blob was damaged and has been removed")
	ErrMismatch = errors.New("the content does not match its digest")
	ErrNoRoom   = errors.New("no room in the data directory")
	ErrDisk     = errors.New("the data directory cannot be used")
	ErrBusy     = errors.New("already being written")
	ErrAborted  = errors.New("the download stopped")
)

const (
	sumsSuffix = ".sums"
	blockSize  = 4096
)

// Info describes a stored blob.
type Info struct {
	Digest digest.Digest
	Size   int64
	Stored time.Time
}

type entry struct{ size, storedUnixNano int64 }

// Store is a directory of blobs. It is safe for concurrent use by one process.
type Store struct {
	dir       string
	onDamaged func(digest.Digest)
	chunks    sync.Pool
	disk      *disk.Monitor
	// removeAll is os.RemoveAll. Tests replace it to simulate a slow disk.
	removeAll func(path string) error

	// renaming is held while files are renamed, and guards renamed.
	renaming chan struct{}
	// renamed counts the files that were renamed for removal, to give each a name of its own.
	renamed uint64

	// mu is never held during a file system call.
	mu       sync.Mutex
	blobs    map[digest.Digest]entry
	partials map[string]*partial
	readers  map[digest.Digest]int
	// detached are the removed files that still have their old name, by that path.
	detached map[string]*removal
	used     int64
	closed   bool
}

// Open indexes the store in dir. It creates the directories if necessary, and deletes files that do not belong there.
// onDamaged is called for each blob that is removed because it is damaged.
func Open(dir string, onDamaged func(digest.Digest)) (*Store, error) {
	return OpenOn(disk.NewMonitor(), dir, onDamaged)
}

// OpenOn is Open for a caller that has other files on the same disk, and shares its monitor with the store.
func OpenOn(monitor *disk.Monitor, dir string, onDamaged func(digest.Digest)) (*Store, error) {
	s := &Store{
		dir: dir, onDamaged: onDamaged, disk: monitor, removeAll: os.RemoveAll, renaming: make(chan struct{}, 1),
		detached: map[string]*removal{},
		chunks:   sync.Pool{New: func() any { return new(chunk) }},
		blobs:    map[digest.Digest]entry{},
		partials: map[string]*partial{},
		readers:  map[digest.Digest]int{},
	}
	if err := s.makeDirectories(); err != nil {
		return nil, err
	}
	for _, algorithm := range algorithms() {
		if err := s.indexBlobs(algorithm); err != nil {
			return nil, err
		}
	}
	return s, s.indexPartials()
}

// Close releases the directory to another process: no blob is opened or removed after it. Open readers keep working.
func (s *Store) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.blobs)
	s.closed = true
}

func algorithms() []digest.Algorithm {
	return []digest.Algorithm{digest.SHA256, digest.SHA384, digest.SHA512}
}

func (s *Store) makeDirectories() error {
	directories := []string{"partial", "blobs"}
	for _, algorithm := range algorithms() {
		directories = append(directories, filepath.Join("blobs", algorithm.String()))
	}
	for _, directory := range directories {
		path := filepath.Join(s.dir, directory)
		if info, err := os.Stat(path); err == nil && !info.IsDir() {
			_ = os.Remove(path) // MkdirAll reports it if this fails
		}
		if err := os.MkdirAll(path, 0o700); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) indexBlobs(algorithm digest.Algorithm) error {
	directory := filepath.Join(s.dir, "blobs", algorithm.String())
	return indexDirectory(directory, func(info fs.FileInfo) bool {
		d := digest.NewDigestFromEncoded(algorithm, info.Name())
		if d.Validate() != nil {
			return false
		}
		s.blobs[d] = entry{info.Size(), info.ModTime().UnixNano()}
		s.used += Footprint(info.Size())
		return true
	})
}

// indexDirectory calls keep for each content file. It deletes those that are not kept, checksum files without content,
// and everything else.
func indexDirectory(directory string, keep func(fs.FileInfo) bool) error {
	files, err := os.ReadDir(directory)
	if err != nil {
		return err
	}
	lastKept := "" // names are sorted, so checksums follow their content
	for _, file := range files {
		if owner, isSums := strings.CutSuffix(file.Name(), sumsSuffix); isSums {
			if owner == lastKept && file.Type().IsRegular() {
				continue
			}
		} else if info, err := file.Info(); err == nil && info.Mode().IsRegular() && keep(info) {
			lastKept = file.Name()
			continue
		}
		_ = os.RemoveAll(filepath.Join(directory, file.Name())) // if this fails, the file only wastes space
	}
	return nil
}

// Footprint is the disk space that a blob of this size takes, checksums included.
func Footprint(size int64) int64 {
	blocks := func(n int64) int64 { return (n + blockSize - 1) / blockSize * blockSize }
	return blocks(size) + blocks(512+4*chunkCount(size))
}

func (s *Store) path(d digest.Digest) string {
	return filepath.Join(s.dir, "blobs", d.Algorithm().String(), d.Encoded())
}

// Has reports whether the blob is stored, with that size.
func (s *Store) Has(d digest.Digest, size int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, ok := s.blobs[d]
	return ok && e.size == size
}

// Used returns the disk space taken. A blob that is being written counts at its
// full size, and a detached blob counts until it is unlinked.
func (s *Store) Used() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used
}

// Stalled reports whether some file operation has been pending for over a second. Syncing or deleting a large file gets longer.
func (s *Store) Stalled() bool { return s.disk.Stalled() }

// List returns the stored blobs, newest first.
func (s *Store) List() []Info {
	s.mu.Lock()
	all := make([]Info, 0, len(s.blobs))
	for d, e := range s.blobs {
		all = append(all, Info{d, e.size, time.Unix(0, e.storedUnixNano)})
	}
	s.mu.Unlock()
	slices.SortFunc(all, func(a, b Info) int {
		return cmp.Or(b.Stored.Compare(a.Stored), cmp.Compare(a.Digest, b.Digest))
	})
	return all
}

// Reading reports whether the blob is open for reading.
func (s *Store) Reading(d digest.Digest) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.readers[d] > 0
}

// Hold counts a blob as being read, which prevents its removal, until release is called.
func (s *Store) Hold(d digest.Digest) (release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readers[d]++
	return func() { s.doneReading(d) }
}

// Audit calls Check for every blob.
func (s *Store) Audit() {
	for _, blob := range s.List() {
		s.Check(blob.Digest)
	}
}

// Check removes a blob whose file is missing or has changed size. It reads no content, and does nothing while the disk is stalled.
func (s *Store) Check(d digest.Digest) {
	s.mu.Lock()
	e, stored := s.blobs[d]
	s.mu.Unlock()
	if !stored || s.Stalled() {
		return
	}
	info, err := disk.TryRead(s.disk, func() (fs.FileInfo, error) { return os.Lstat(s.path(d)) }, func(fs.FileInfo) {})
	if isNotExist(err) || err == nil && (!info.Mode().IsRegular() || info.Size() != e.size) {
		_ = s.drop(d, e, fs.ErrNotExist) // drop calls onDamaged
	}
}
