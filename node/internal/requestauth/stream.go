package requestauth

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// A stream is a series of frames. Each is a 4-byte big-endian length and an encrypted piece that is
// bound to its position. An empty piece ends the stream, so that a truncated one is not taken for complete.
const (
	pieceSize    = 64 << 10
	maxFrameSize = pieceSize + 64
)

// Writer encrypts a stream that is too long to hold in memory.
type Writer struct {
	to          io.Writer
	ring        secret.Ring
	path, nonce string
	count       int
}

// NewWriter returns a Writer, which must be closed for the stream to be complete.
func NewWriter(to io.Writer, ring secret.Ring, path, nonce string) *Writer {
	return &Writer{to: to, ring: ring, path: path, nonce: nonce}
}

func numbered(nonce string, count int) string { return fmt.Sprintf("%s\npiece %d", nonce, count) }

func (w *Writer) Write(p []byte) (n int, err error) {
	for piece := range slices.Chunk(p, pieceSize) {
		if err := w.frame(piece); err != nil {
			return n, err
		}
		n += len(piece)
	}
	return n, nil
}

// Close ends the stream.
func (w *Writer) Close() error { return w.frame(nil) }

func (w *Writer) frame(piece []byte) error {
	encrypted := Encrypt(w.ring, w.path, numbered(w.nonce, w.count), piece)
	w.count++
	_, err := w.to.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(encrypted))), encrypted...))
	return err
}

type reader struct {
	from        io.Reader
	ring        secret.Ring
	path, nonce string
	count       int
	piece       []byte
	err         error
}

// NewReader decrypts what a Writer wrote. It returns io.EOF only if the stream was complete.
func NewReader(from io.Reader, ring secret.Ring, path, nonce string) io.Reader {
	return &reader{from: from, ring: ring, path: path, nonce: nonce}
}

func (r *reader) Read(p []byte) (int, error) {
	if len(r.piece) == 0 && r.err == nil {
		r.piece, r.err = r.next()
	}
	if r.err != nil {
		return 0, r.err
	}
	n := copy(p, r.piece)
	r.piece = r.piece[n:]
	return n, nil
}

func (r *reader) next() ([]byte, error) {
	var size uint32
	err := binary.Read(r.from, binary.BigEndian, &size)
	if err == nil && size > maxFrameSize {
		return nil, ErrOtherSecret
	}
	encrypted := make([]byte, size)
	if err == nil {
		_, err = io.ReadFull(r.from, encrypted)
	}
	if errors.Is(err, io.EOF) {
		return nil, io.ErrUnexpectedEOF
	}
	if err != nil {
		return nil, err
	}
	piece, err := Decrypt(r.ring, r.path, numbered(r.nonce, r.count), encrypted)
	r.count++
	if err == nil && len(piece) == 0 {
		return nil, io.EOF
	}
	return piece, err
}
