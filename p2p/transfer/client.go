package transfer

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	dialTimeout  = 5 * time.Second
	maxIdle      = 16
	maxIdleEach  = 4
	maxErrorText = 256
)

type memberKey struct{}

// Client reads blobs from other peers.
type Client struct{ transport *http.Transport }

// NewClient returns a client that proves m's secret and accepts only peers that do.
func NewClient(m *mesh.Mesh) *Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		to, _ := ctx.Value(memberKey{}).(mesh.Member)
		ctx, cancel := context.WithTimeout(ctx, dialTimeout)
		defer cancel()
		raw, err := (&net.Dialer{}).DialContext(ctx, "tcp", to.BlobAddress.String())
		if err != nil {
			return nil, err
		}
		conn := tls.Client(gatheredReads{raw, bufio.NewReaderSize(raw, gatherSize)}, m.TLS(&to))
		if err := conn.HandshakeContext(ctx); err != nil {
			_ = raw.Close()
			return nil, err
		}
		return conn, nil
	}
	return &Client{&http.Transport{
		DialTLSContext: dial, DisableCompression: true, MaxResponseHeaderBytes: maxHeaderBytes,
		MaxIdleConns: maxIdle, MaxIdleConnsPerHost: maxIdleEach, IdleConnTimeout: idleTimeout,
	}}
}

// CloseIdle drops the connections that are not in use.
func (c *Client) CloseIdle() { c.transport.CloseIdleConnections() }

// Open starts to read from a peer. A parent may rightly be silent for long, so the
// caller watches for stalls and ends the transfer through ctx.
func (c *Client) Open(ctx context.Context, from mesh.Member, request Request) (About, io.ReadCloser, error) {
	if from.State == mesh.Incompatible {
		return About{}, nil, mesh.ErrIncompatible
	}
	// Connections are pooled by host, so it names the peer's process rather than an address that may be reused.
	host := fmt.Sprintf("%s.%x", hex.EncodeToString(from.Key[:min(16, len(from.Key))]), uint64(from.Boot))
	get, err := http.NewRequestWithContext(context.WithValue(ctx, memberKey{}, from), http.MethodGet, "https://"+host+blobPath+"?"+request.query(), nil)
	if err != nil {
		return About{}, nil, err
	}
	get.Header.Set("Range", request.byteRange())
	response, err := c.transport.RoundTrip(get)
	if err != nil {
		return About{}, nil, err
	}
	about, err := describe(response, request.Offset)
	if err != nil {
		_ = response.Body.Close()
		return About{}, nil, err
	}
	return about, response.Body, nil
}

func describe(response *http.Response, offset int64) (About, error) {
	if response.StatusCode != http.StatusOK && response.StatusCode != http.StatusPartialContent {
		text, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorText))
		switch response.StatusCode {
		case http.StatusNotFound:
			return About{}, ErrAbsent
		case http.StatusConflict:
			return About{}, ErrOutOfTurn
		default:
			return About{}, fmt.Errorf("it answered %d: %q", response.StatusCode, text)
		}
	}
	size, sizeErr := strconv.ParseInt(response.Header.Get(sizeHeader), 10, 64)
	label, labelErr := url.QueryUnescape(response.Header.Get(labelHeader))
	if sizeErr != nil || labelErr != nil || response.ContentLength != size-offset {
		return About{}, errors.New("its answer has malformed headers")
	}
	return About{Size: size, Label: label, Complete: response.Header.Get(completeHeader) == "true"}, nil
}
