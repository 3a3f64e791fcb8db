// Package decompress reads a stream that is plain, gzip or zstd, in bounded memory.
package decompress

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/klauspost/compress/zstd"
)

// maxWindow is the most history, and so memory, that a zstd stream may ask for. The zstd command
// has the same limit unless it is told otherwise. k3s and RKE2 use 32 MiB.
const maxWindow = 128 << 20

const bufferSize = 256 << 10

// Open returns the decompressed content of a stream, and how it was compressed.
// Checksums are verified as the content is read, the last one at its end.
func Open(from io.Reader) (io.ReadCloser, compression.Compression, error) {
	buffered := bufio.NewReaderSize(from, bufferSize)
	start, err := buffered.Peek(zstd.HeaderMaxSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, compression.None, err
	}
	switch {
	case bytes.HasPrefix(start, []byte{0x1f, 0x8b}):
		content, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, compression.GZip, explain(compression.GZip, err)
		}
		return reader{content, compression.GZip}, compression.GZip, nil
	case new(zstd.Header).Decode(start) == nil:
		content, err := zstd.NewReader(buffered, zstd.WithDecoderMaxWindow(maxWindow), zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, compression.ZStd, err
		}
		return reader{content.IOReadCloser(), compression.ZStd}, compression.ZStd, nil
	default:
		return io.NopCloser(buffered), compression.None, nil
	}
}

// reader adds the cause and the cure to a decompressor's errors.
type reader struct {
	content io.ReadCloser
	format  compression.Compression
}

func (r reader) Read(data []byte) (int, error) {
	n, err := r.content.Read(data)
	if err != nil && !errors.Is(err, io.EOF) {
		err = explain(r.format, err)
	}
	return n, err
}

func (r reader) Close() error { return r.content.Close() }

func explain(format compression.Compression, err error) error {
	if errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		return fmt.Errorf("its zstd window is past the limit of %d MiB; decompress it with 'zstd -d --long=31' first", maxWindow>>20)
	}
	return fmt.Errorf("its %s compression is damaged or cut short (%w); copy the archive again", format, err)
}
