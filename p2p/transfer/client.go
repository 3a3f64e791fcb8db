package transfer

import (
	"bufio"
	"context"
	"crypto/tls"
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
	dialTimeout    = 5 * time.Second
	maxIdle        = 16
	maxIdlePerPeer = 4
	maxErrorText   = 256
)

type memberKey struct{}

// Client reads blobs from other peers.
type Client struct{ transport *http.Transport }

// NewClient returns a client that authenticates with m's secret, and reads only from peers that have it.
func NewClient(m *mesh.Mesh) *Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		to, _ := ctx.Value(memberKey{}).(mesh.Member)
		ctx, cancel := context.WithTimeout(ctx, dialTimeout)
		defer cancel()
		raw, err := m.DialBlobs(ctx, to)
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
		MaxIdleConns: maxIdle, MaxIdleConnsPerHost: maxIdlePerPeer, IdleConnTimeout: idleTimeout,
	}}
}

// CloseIdle drops the connections that are not in use.
func (c *Client) CloseIdle() { c.transport.CloseIdleConnections() }

// Open starts to read from a peer. A parent that is waiting for its own source may send nothing
// for a long time, so there is no timeout: the caller watches for stalls and cancels ctx.
// A peer that is at its limit of uploads gives mesh.ErrBusy.
func (c *Client) Open(ctx context.Context, from mesh.Member, request Request) (About, io.ReadCloser, error) {
	if from.State == mesh.Incompatible {
		return About{}, nil, mesh.ErrIncompatible
	}
	// Connections are pooled by host, so the host names the peer's process. Its address may be reused by another.
	host := fmt.Sprintf("%x.%x", []byte(from.Key[:min(16, len(from.Key))]), uint64(from.Boot))
	ctx = context.WithValue(ctx, memberKey{}, from)
	get, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+host+blobPath+"?"+request.query(), nil)
	if err != nil {
		return About{}, nil, err
	}
	get.Header.Set("Range", request.byteRange())
	response, err := c.transport.RoundTrip(get)
	if err != nil {
		return About{}, nil, err
	}
	about, err := describe(response, request)
	if err != nil {
		_ = response.Body.Close()
		return About{}, nil, err
	}
	return about, response.Body, nil
}

func describe(response *http.Response, request Request) (About, error) {
	if response.StatusCode != http.StatusOK && response.StatusCode != http.StatusPartialContent {
		text, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorText))
		switch response.StatusCode {
		case http.StatusNotFound:
			return About{}, ErrAbsent
		case http.StatusConflict:
			return About{}, ErrOutOfTurn
		case http.StatusServiceUnavailable:
			return About{}, fmt.Errorf("%w: %q", mesh.ErrBusy, text)
		default:
			return About{}, fmt.Errorf("it responded with %d: %q", response.StatusCode, text)
		}
	}
	size, sizeErr := strconv.ParseInt(response.Header.Get(sizeHeader), 10, 64)
	label, labelErr := url.QueryUnescape(response.Header.Get(labelHeader))
	if sizeErr != nil || labelErr != nil || response.ContentLength != request.endIn(size)-request.Offset {
		return About{}, errors.New("its response has malformed headers")
	}
	return About{Size: size, Label: label, Complete: response.Header.Get(completeHeader) == "true"}, nil
}
