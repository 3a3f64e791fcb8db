// Package tarindex reads the files of a tar archive in any order, without unpacking it.
package tarindex

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
)

const (
	maxFiles = 1 << 20
	// maxNameBytes bounds the memory that all names and link targets take together.
	maxNameBytes = 64 << 20
	// maxLinks is the longest chain of links that is followed. It also ends a cycle.
	maxLinks  = 16
	blockSize = 512
)

// Index records where each file of an archive is. If two files have the same name, the later one is used.
type Index struct {
	// Terminated reports whether the archive has tar's end marker. One without it may have been truncated between two
	// files.
	Terminated bool

	archive io.ReaderAt
	entries map[string]entry
}

type entry struct {
	file File
	// target is set for a link, and is relative to the archive's root.
	target string
}

// File is a regular file. Two names that lead to the same file give equal values.
type File struct{ Offset, Size int64 }

// Read reads an archive's headers, and skips the content between them.
func Read(archive io.ReaderAt, size int64) (*Index, error) {
	index := &Index{archive: archive, entries: map[string]entry{}}
	section := io.NewSectionReader(archive, 0, size)
	headers := tar.NewReader(section)
	var contentEnd int64
	nameBytes := 0
	for range maxFiles {
		header, err := headers.Next()
		offset, _ := section.Seek(0, io.SeekCurrent) // a section's position is always known
		switch {
		case errors.Is(err, io.EOF):
			index.Terminated = offset-contentEnd >= blockSize
			return index, nil
		case err != nil && contentEnd == 0:
			return nil, errors.New("it is not a complete tar file, plain or compressed with gzip or zstd; " +
				"give an archive of images, and undo any other compression first")
		case err != nil:
			return nil, fmt.Errorf("it is not a complete tar file: it is damaged or cut short near byte %d (%w); copy the archive again",
				offset, err)
		}
		nameBytes += len(header.Name) + len(header.Linkname)
		if nameBytes > maxNameBytes {
			return nil, fmt.Errorf("its file names take more than %d MiB; save fewer images in one archive", maxNameBytes>>20)
		}
		contentEnd = offset + header.Size
		index.add(header, offset)
	}
	return nil, fmt.Errorf("it has more than %d files; save fewer images in one archive", maxFiles)
}

func (x *Index) add(header *tar.Header, offset int64) {
	name := clean(header.Name)
	switch header.Typeflag {
	case tar.TypeReg:
		x.entries[name] = entry{file: File{offset, header.Size}}
	case tar.TypeLink:
		x.entries[name] = entry{target: clean(header.Linkname)}
	case tar.TypeSymlink:
		x.entries[name] = entry{target: path.Join(path.Dir(name), header.Linkname)}
	}
}

// clean also copies the name, which may be part of a much larger extended header.
func clean(name string) string { return strings.Clone(path.Clean(name)) }

// Names returns the sorted names of all files and links.
func (x *Index) Names() []string { return slices.Sorted(maps.Keys(x.entries)) }

// Find returns the file that a name leads to, through any hard and symbolic links.
func (x *Index) Find(name string) (File, bool) {
	name = path.Clean(name)
	for range maxLinks {
		found, ok := x.entries[name]
		if found.target == "" {
			return found.file, ok
		}
		name = found.target
	}
	return File{}, false
}

// Open returns the bytes that the archive stores for a file. It does not expand a sparse file, whose declared size may
// be huge.
func (x *Index) Open(file File) *io.SectionReader {
	return io.NewSectionReader(x.archive, file.Offset, file.Size)
}
