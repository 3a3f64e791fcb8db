package testregistry

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
)

var challengeParameter = regexp.MustCompile(`(\w+)="([^"]*)"`)

// Client pulls from one repository over plain HTTP, as containerd does: HEAD by
// tag, GET by digest, a token when challenged. It never retries or resumes, so
// it notices every hiccup. It keeps its token, so one Client is one session.
type Client struct {
	Address    string // HOST:PORT of a registry or a peer
	Repository string // as that address names it
	Login      string // "user:password"; empty for anonymous
	Platform   string // linux/amd64 unless set
	Namespace  string // sent as ?ns=, as to a mirror
	// HTTP defaults to a client that uses no proxy and keeps no connection.
	HTTP *http.Client

	mu            sync.Mutex
	authorization string
}

// Refusal is a status that is not a success.
type Refusal struct {
	Status     int
	What, Body string
	Header     http.Header
}

func (r *Refusal) Error() string { return fmt.Sprintf("%d for %s %s", r.Status, r.What, r.Body) }

// StatusOf returns the status of the Refusal in err, or 0.
func StatusOf(err error) int {
	if refusal, ok := errors.AsType[*Refusal](err); ok {
		return refusal.Status
	}
	return 0
}

// Pull fetches and verifies all that the platform needs of a tag or digest,
// three blobs at a time, and returns the top digest.
func (c *Client) Pull(ctx context.Context, reference string) (digest.Digest, error) {
	top, err := c.Resolve(ctx, reference)
	if err != nil {
		return "", err
	}
	for next := top; ; {
		body, err := c.Manifest(ctx, next)
		if err != nil {
			return "", err
		}
		var document struct {
			Manifests, Layers []v1.Descriptor
			Config            v1.Descriptor
		}
		if err := json.Unmarshal(body, &document); err != nil {
			return "", fmt.Errorf("manifest %s: %w", next, err)
		}
		if document.Manifests == nil {
			return top, c.blobs(ctx, append(document.Layers, document.Config))
		}
		next, err = c.choose(document.Manifests)
		if err != nil {
			return "", err
		}
	}
}

func (c *Client) choose(entries []v1.Descriptor) (digest.Digest, error) {
	want := cmp.Or(c.Platform, "linux/amd64")
	for _, entry := range entries {
		if p := entry.Platform; p == nil || strings.TrimSuffix(p.OS+"/"+p.Architecture+"/"+p.Variant, "/") == want {
			return entry.Digest, nil
		}
	}
	return "", fmt.Errorf("the index has nothing for %s", want)
}

func (c *Client) blobs(ctx context.Context, wanted []v1.Descriptor) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(3)
	for _, blob := range wanted {
		if len(blob.URLs) == 0 {
			group.Go(func() error { return c.Blob(ctx, blob.Digest) })
		}
	}
	return group.Wait()
}

// Resolve returns the digest that a HEAD names.
func (c *Client) Resolve(ctx context.Context, reference string) (digest.Digest, error) {
	response, err := c.Open(ctx, http.MethodHead, "manifests/"+reference, nil)
	if err != nil {
		return "", err
	}
	response.Body.Close()
	return digest.Parse(response.Header.Get("Docker-Content-Digest"))
}

// Manifest fetches and verifies a manifest.
func (c *Client) Manifest(ctx context.Context, d digest.Digest) ([]byte, error) {
	var body bytes.Buffer
	err := c.fetch(ctx, "manifests", d, &body)
	return body.Bytes(), err
}

// Blob fetches and verifies a blob, and keeps none of it.
func (c *Client) Blob(ctx context.Context, d digest.Digest) error {
	return c.fetch(ctx, "blobs", d, io.Discard)
}

func (c *Client) fetch(ctx context.Context, kind string, d digest.Digest, keep io.Writer) error {
	response, err := c.Open(ctx, http.MethodGet, kind+"/"+d.String(), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	verifier := d.Verifier()
	if n, err := io.Copy(io.MultiWriter(verifier, keep), response.Body); err != nil {
		return fmt.Errorf("%s/%s, after %d bytes: %w", kind, d, n, err)
	}
	if !verifier.Verified() {
		return fmt.Errorf("%s/%s: wrong bytes", kind, d)
	}
	return nil
}

// Open sends one request for a path within the repository, such as "tags/list?n=2",
// and answers one challenge. A status from 300 up is a *Refusal.
func (c *Client) Open(ctx context.Context, method, tail string, header http.Header) (*http.Response, error) {
	target, err := url.Parse("http://" + c.Address + "/v2/" + c.Repository + "/" + tail)
	if err != nil {
		return nil, err
	}
	if c.Namespace != "" {
		target.RawQuery = strings.TrimPrefix(target.RawQuery+"&ns="+url.QueryEscape(c.Namespace), "&")
	}
	c.mu.Lock()
	authorization := c.authorization
	c.mu.Unlock()
	response, err := c.send(ctx, method, target, header, authorization)
	refusal, _ := errors.AsType[*Refusal](err)
	if refusal == nil || refusal.Status != http.StatusUnauthorized || refusal.Header.Get("Www-Authenticate") == "" {
		return response, err
	}
	authorization, err = c.answer(ctx, refusal.Header.Get("Www-Authenticate"))
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	c.authorization = authorization
	c.mu.Unlock()
	return c.send(ctx, method, target, header, authorization)
}

func (c *Client) answer(ctx context.Context, challenge string) (string, error) {
	var basic string
	if c.Login != "" {
		basic = "Basic " + base64.StdEncoding.EncodeToString([]byte(c.Login))
	}
	if strings.HasPrefix(challenge, "Basic") {
		return basic, nil
	}
	parameters := map[string]string{}
	for _, match := range challengeParameter.FindAllStringSubmatch(challenge, -1) {
		parameters[match[1]] = match[2]
	}
	realm, err := url.Parse(parameters["realm"])
	if err != nil {
		return "", err
	}
	query := realm.Query()
	query.Set("service", parameters["service"])
	query.Set("scope", "repository:"+c.Repository+":pull")
	realm.RawQuery = query.Encode()
	response, err := c.send(ctx, http.MethodGet, realm, nil, basic)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	var issued struct {
		Token       string `json:"token"`
		AccessToken string `json:"access_token"`
	}
	err = json.NewDecoder(response.Body).Decode(&issued)
	return "Bearer " + cmp.Or(issued.Token, issued.AccessToken), err
}

func (c *Client) send(ctx context.Context, method string, target *url.URL, header http.Header, authorization string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, target.String(), nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", v1.MediaTypeImageIndex+", "+v1.MediaTypeImageManifest+", */*")
	if authorization != "" {
		request.Header.Set("Authorization", authorization)
	}
	maps.Copy(request.Header, header)
	client := *cmp.Or(c.HTTP, &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true}})
	client.CheckRedirect = func(next *http.Request, via []*http.Request) error {
		if next.URL.Host != target.Host { // net/http would keep it for another port
			next.Header.Del("Authorization")
		}
		if len(via) >= 10 {
			return errors.New("too many redirects")
		}
		return nil
	}
	response, err := client.Do(request)
	if err != nil || response.StatusCode < 300 {
		return response, err
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(response.Body, 4096)) // the status matters most
	return nil, &Refusal{Status: response.StatusCode, What: method + " " + target.Path, Body: string(body), Header: response.Header}
}
