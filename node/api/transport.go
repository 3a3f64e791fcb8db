package api

import "net/http"

// WithTransport returns a client like c that sends its requests through transport,
// for a status port that a plain TCP connection does not reach.
func (c *Client) WithTransport(transport http.RoundTripper) *Client {
	changed := *c
	changed.http = &http.Client{Transport: transport}
	return &changed
}
