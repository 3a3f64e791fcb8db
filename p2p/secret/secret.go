// Package secret reads the mesh secret and derives a separate key for each use.
//
// The secret is one or more lines of text. The first is used and all are
// accepted, which is how it is changed without an outage.
package secret

import (
	"bytes"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	minLength   = 32
	maxLines    = 8
	maxFileSize = 64 << 10
	cure        = "make one with: openssl rand -hex 32"
)

// Ring is the mesh secret in all its current forms. It is immutable.
type Ring struct{ lines []string }

// Generate returns the text of a new secret.
func Generate() []byte {
	raw := make([]byte, 32)
	_, _ = rand.Read(raw) // never fails
	return []byte(hex.EncodeToString(raw) + "\n")
}

// Parse reads the text of a secret file. A byte order mark, UTF-16, CRLF,
// blank lines and spaces around a secret are not part of it.
func Parse(text []byte) (Ring, error) {
	text, _, err := transform.Bytes(textunicode.BOMOverride(encoding.Nop.NewDecoder()), text)
	if err != nil || !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0 {
		return Ring{}, errors.New("the secret is not text; " + cure)
	}
	var ring Ring
	unified := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))
	for i, line := range strings.Split(unified, "\n") {
		line = strings.TrimFunc(line, invisible)
		if line == "" || slices.Contains(ring.lines, line) {
			continue
		}
		// If a comment were accepted as a secret, whoever guessed it could join the mesh.
		if strings.HasPrefix(line, "# ") {
			return Ring{}, fmt.Errorf("line %d looks like a comment, but every line is a secret; remove it", i+1)
		}
		if n := utf8.RuneCountInString(line); n < minLength {
			return Ring{}, fmt.Errorf("line %d has %d characters and a secret needs %d; %s", i+1, n, minLength, cure)
		}
		ring.lines = append(ring.lines, line)
	}
	switch {
	case len(ring.lines) == 0:
		return Ring{}, errors.New("the secret is empty; " + cure)
	case len(ring.lines) > maxLines:
		return Ring{}, fmt.Errorf("there are %d secrets and the limit is %d; remove the retired ones", len(ring.lines), maxLines)
	}
	return ring, nil
}

func invisible(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) }

// Load reads a secret file.
func Load(path string) (Ring, error) {
	file, err := os.Open(path)
	if err != nil {
		return Ring{}, fmt.Errorf("reading the secret file: %w; give the path of the file that the other peers use, or %s", err, cure)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return Ring{}, fmt.Errorf("reading the secret file: %w", err)
	}
	if len(text) > maxFileSize {
		return Ring{}, fmt.Errorf("secret file %s is larger than %d bytes, so it is probably another file; %s", path, maxFileSize, cure)
	}
	ring, err := Parse(text)
	if err != nil {
		return Ring{}, fmt.Errorf("secret file %s: %w", path, err)
	}
	return ring, nil
}

// Keys derives one 32-byte key from each secret for the given use. The first
// is the one to send with; all are to be accepted.
func (r Ring) Keys(use string) [][]byte {
	keys := make([][]byte, len(r.lines))
	for i, line := range r.lines {
		// HKDF fails only for lengths far beyond this one.
		keys[i], _ = hkdf.Key(sha256.New, []byte(line), []byte("kuik-mesh"), use, 32)
	}
	return keys
}

// Empty reports whether r is the zero Ring.
func (r Ring) Empty() bool { return len(r.lines) == 0 }

// Equal reports whether both rings have the same secrets in the same order.
func (r Ring) Equal(other Ring) bool { return slices.Equal(r.lines, other.lines) }

// String hides the secrets.
func (r Ring) String() string { return fmt.Sprintf("[%d secrets]", len(r.lines)) }

// GoString hides the secrets from %#v.
func (r Ring) GoString() string { return r.String() }
