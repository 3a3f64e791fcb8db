package rpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/fxamacker/cbor/v2"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/datagram"
)

// MaxMessageSize bounds each request and each response.
const MaxMessageSize = 16 << 20

// ErrTooLarge means that a message is larger than MaxMessageSize.
var ErrTooLarge = errors.New("past the limit")

func tooLarge(size int) error {
	return fmt.Errorf("a message of %d bytes is %w of %d", size, ErrTooLarge, MaxMessageSize)
}

// envelope is one message. A request names its method, and a response may carry an error.
type envelope struct {
	Method string          `cbor:"1,keyasint,omitempty"`
	Error  string          `cbor:"2,keyasint,omitempty"`
	Body   cbor.RawMessage `cbor:"3,keyasint,omitempty"`
	// ID is set in a request that is first sent in datagrams, so that it is served once if it is repeated over a connection.
	ID datagram.ID `cbor:"4,keyasint,omitempty"`
}

// encodeFrame returns a message as it is sent: a 4-byte big-endian length, then that many bytes of CBOR.
func encodeFrame(e envelope) ([]byte, error) {
	data, err := cbor.Marshal(e)
	if err != nil {
		return nil, err
	}
	if len(data) > MaxMessageSize {
		return nil, tooLarge(len(data))
	}
	return append(binary.BigEndian.AppendUint32(make([]byte, 0, 4+len(data)), uint32(len(data))), data...), nil
}

func readFrame(r io.Reader) (envelope, error) {
	var e envelope
	var length [4]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return e, err
	}
	size := binary.BigEndian.Uint32(length[:])
	if size > MaxMessageSize {
		return e, tooLarge(int(size))
	}
	// The buffer grows with the bytes that arrive, so that a false length allocates nothing.
	data, err := io.ReadAll(io.LimitReader(r, int64(size)))
	if err != nil {
		return e, err
	}
	return e, cbor.Unmarshal(data, &e)
}
