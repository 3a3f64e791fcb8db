package link

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"
)

const (
	dialTimeout  = 10 * time.Second
	callTimeout  = 20 * time.Second
	maxReplySize = 64 << 20
)

// Client is a member's client for its hub. It honours HTTPS_PROXY.
type Client struct {
	address   string
	transport *http.Transport
}

// NewClient returns a client for the hub at HOST:PORT whose key has the given fingerprint.
func NewClient(address, hub string, self *Identity) *Client {
	return &Client{address, &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: (&net.Dialer{Timeout: dialTimeout}).DialContext,
		TLSClientConfig: self.clientTLS(hub), TLSHandshakeTimeout: dialTimeout, MaxIdleConnsPerHost: 4, IdleConnTimeout: 30 * time.Second,
	}}
}

// Close ends the connections that are not in use.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Join asks to become a member. Asking again is harmless.
func (c *Client) Join(ctx context.Context, application Application) error {
	_, err := call[struct{}](ctx, c, JoinPath, application, callTimeout)
	return err
}

// Orders is a long poll. It returns as soon as the hub's orders differ from last, or returns last after one heartbeat.
func (c *Client) Orders(ctx context.Context, last Orders) (Orders, error) {
	orders, err := call[Orders](ctx, c, OrdersPath, OrdersRequest{After: last.Revision}, last.Heartbeat+callTimeout)
	if err != nil || orders.Revision == last.Revision {
		return last, err
	}
	orders.Heartbeat = min(max(orders.Heartbeat, time.Second/10), LongestHeartbeat)
	return orders, nil
}

// Report sends a heartbeat.
func (c *Client) Report(ctx context.Context, report Report) error {
	_, err := call[struct{}](ctx, c, ReportPath, report, callTimeout)
	return err
}

// Image describes an image that is placed on this member.
func (c *Client) Image(ctx context.Context, name string) (Image, error) {
	return call[Image](ctx, c, ImagePath, ImageRequest{Image: name}, callTimeout)
}

// OpenPart reads a part of an image that is placed on this member. It has no timeout besides that of ctx.
func (c *Client) OpenPart(ctx context.Context, request ImageRequest) (io.ReadCloser, error) {
	return open(ctx, c, PartPath, request)
}

func call[Reply, Request any](ctx context.Context, c *Client, path string, request Request, timeout time.Duration) (reply Reply, _ error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	body, err := open(ctx, c, path, request)
	if err != nil {
		return reply, err
	}
	defer body.Close()
	text, err := io.ReadAll(io.LimitReader(body, maxReplySize))
	if err == nil {
		err = json.Unmarshal(text, &reply)
	}
	if err != nil {
		return reply, fmt.Errorf("the answer of the hub at %s is unreadable: %w", c.address, err)
	}
	return reply, nil
}

func open[Request any](ctx context.Context, c *Client, path string, request Request) (io.ReadCloser, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+c.address+path, bytes.NewReader(body))
	if err != nil {
		return nil, fmt.Errorf("%q is not a hub's address; give HOST:PORT", c.address)
	}
	// With this header, even empty, net/http sends the POST again if an idle connection turns out to be dead.
	post.Header["Idempotency-Key"] = nil
	response, err := c.transport.RoundTrip(post)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the hub at %s: %w", c.address, err)
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	refusal := &Refusal{Status: response.StatusCode}
	if json.NewDecoder(io.LimitReader(response.Body, 1<<16)).Decode(refusal) != nil || refusal.Message == "" {
		refusal.Message = "the hub answers " + response.Status + "; it may be of an older version"
	}
	return nil, refusal
}

// StatusOf returns the HTTP status of the hub's Refusal in err, or 0 if the hub did not answer with one.
func StatusOf(err error) int {
	if refusal, refused := errors.AsType[*Refusal](err); refused {
		return refusal.Status
	}
	return 0
}
