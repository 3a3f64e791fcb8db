// Package textfile reads small configuration files, with or without a byte order mark.
package textfile

import (
	"fmt"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxSize is the largest file that is read. It is four times what a Kubernetes Secret can hold.
const MaxSize = 4 << 20

// Read returns a file's text in UTF-8.
func Read(path string) ([]byte, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular(): // opening a pipe could block forever
		return nil, fmt.Errorf("%s is not a regular file", path)
	case info.Size() > MaxSize:
		return nil, fmt.Errorf("%s has %d bytes; the limit is %d", path, info.Size(), MaxSize)
	}
	raw, err := os.ReadFile(path)
	return Decode(raw), err
}

// Decode returns raw in UTF-8. A byte order mark selects the encoding and is removed.
func Decode(raw []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), raw) // invalid UTF-16 is replaced, and is no error
	return text
}
