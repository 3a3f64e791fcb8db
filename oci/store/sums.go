package store

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"

	"github.com/opencontainers/go-digest"
)

// ChunkSize is the unit that is checksummed, and the most that a reader buffers.
const ChunkSize = 128 << 10

// maxLabelSize bounds the caller's label that is stored with a blob.
const maxLabelSize = 1024

const sumsMagic = "kuiksum1"

// noChecksum stands for a chunk that has not been written. A chunk whose checksum happens to be this is not resumed.
const noChecksum = 0

type chunk [ChunkSize]byte

func chunkCount(size int64) int64 { return (size + ChunkSize - 1) / ChunkSize }

func chunkLength(index, size int64) int64 { return min(ChunkSize, size-index*ChunkSize) }

func checksum(data []byte) uint32 { return crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)) }

// sums is the content of a blob's checksum file. All numbers are big-endian:
//
//	magic, size (8), label length (2), label, CRC of the digest and all that (4)
//	the CRC-32C of each chunk (4 each), or noChecksum
//	once the blob is complete, the CRC of those (4)
type sums struct {
	size     int64
	label    string
	chunks   []uint32
	complete bool
}

func (s sums) header(d digest.Digest) []byte {
	out := binary.BigEndian.AppendUint64([]byte(sumsMagic), uint64(s.size))
	out = append(binary.BigEndian.AppendUint16(out, uint16(len(s.label))), s.label...)
	return binary.BigEndian.AppendUint32(out, checksum(append([]byte(d), out...)))
}

func encodeChunks(chunks []uint32) []byte {
	out, _ := binary.Append(nil, binary.BigEndian, chunks) // a slice of numbers always encodes
	return out
}

func (s sums) encode(d digest.Digest) []byte {
	body := encodeChunks(s.chunks)
	if s.complete {
		body = binary.BigEndian.AppendUint32(body, checksum(body))
	}
	return append(s.header(d), body...)
}

func decodeSums(d digest.Digest, data []byte) (sums, error) {
	const fixed = len(sumsMagic) + 8 + 2
	unreadable := errors.New("unreadable checksums")
	if len(data) < fixed {
		return sums{}, unreadable
	}
	labelEnd := fixed + int(binary.BigEndian.Uint16(data[fixed-2:]))
	if len(data) < labelEnd {
		return sums{}, unreadable
	}
	s := sums{size: int64(binary.BigEndian.Uint64(data[len(sumsMagic):])), label: string(data[fixed:labelEnd])}
	body, intact := bytes.CutPrefix(data, s.header(d))
	if !intact || s.size < 0 || s.size > maxBlobSize {
		return sums{}, unreadable
	}
	count := min(chunkCount(s.size), int64(len(body)/4))
	s.chunks = make([]uint32, count)
	for i := range s.chunks {
		s.chunks[i] = binary.BigEndian.Uint32(body[4*i:])
	}
	trailer := body[4*count:]
	s.complete = count == chunkCount(s.size) && len(trailer) == 4 && binary.BigEndian.Uint32(trailer) == checksum(body[:4*count])
	return s, nil
}

func readSums(path string, d digest.Digest, size int64) (sums, error) {
	file, err := os.Open(path + sumsSuffix)
	if err != nil {
		return sums{}, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, 2*maxLabelSize+4*chunkCount(size)))
	if err != nil {
		return sums{}, err
	}
	s, err := decodeSums(d, data)
	if err == nil && s.size != size {
		return sums{}, errors.New("the checksums are for another size")
	}
	return s, err
}
