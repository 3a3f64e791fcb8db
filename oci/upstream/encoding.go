package upstream

import (
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"
)

const (
	// maxZstdWindow bounds a decoder's memory. HTTP allows senders 8 MiB (RFC 9659).
	maxZstdWindow = 32 << 20
	maxEncodings  = 2
)

// encodingsOf lists a response's content codings, outermost first. Some servers compress although the request accepts
// only identity.
func encodingsOf(header http.Header) []string {
	names := strings.Fields(strings.ToLower(strings.ReplaceAll(strings.Join(header.Values("Content-Encoding"), ","), ",", " ")))
	names = slices.DeleteFunc(names, func(name string) bool { return name == "identity" })
	slices.Reverse(names)
	return names
}

// decode undoes content codings. The caller bounds how much it reads.
func decode(body io.Reader, encodings []string) (io.Reader, error) {
	if len(encodings) > maxEncodings {
		return nil, fmt.Errorf("it has more than %d content encodings", maxEncodings)
	}
	for _, name := range encodings {
		var err error
		switch name {
		case "gzip", "x-gzip":
			body, err = gzip.NewReader(body)
		case "zstd":
			// Without concurrency the decoder starts no goroutine, and so needs no Close.
			body, err = zstd.NewReader(body, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		case "deflate":
			body, err = inflate(bufio.NewReader(body))
		default:
			err = fmt.Errorf("its content encoding %.20q is unknown", name)
		}
		if err != nil {
			return nil, err
		}
	}
	return body, nil
}

// inflate reads both meanings of "deflate": HTTP's has a zlib header, and containerd's has none.
func inflate(body *bufio.Reader) (io.Reader, error) {
	if start, _ := body.Peek(2); len(start) == 2 && start[0]&0x0f == 8 && (int(start[0])<<8|int(start[1]))%31 == 0 {
		return zlib.NewReader(body)
	}
	return flate.NewReader(body), nil
}

// decodeStart returns at most limit decoded bytes. It also returns those before an error.
func decodeStart(encoded []byte, encodings []string, limit int64) ([]byte, error) {
	decoder, err := decode(bytes.NewReader(encoded), encodings)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(decoder, limit))
}

func startsCompressed(data []byte) bool {
	return bytes.HasPrefix(data, []byte("\x1f\x8b")) || bytes.HasPrefix(data, []byte("\x28\xb5\x2f\xfd"))
}
