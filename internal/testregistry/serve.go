package testregistry

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/opencontainers/image-spec/specs-go"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
)

// Signature is in the query of every signed URL, for tests that it is never logged.
const Signature = "signed-url-secret"

var route = regexp.MustCompile(`^/(v2|storage)/(.+)/(manifests|blobs|tags|referrers)/([^/]+)$`)

type token struct {
	credential string
	scopes     []string
	uses       int
}

// call is one request, with the registry's quirks as they were when it came.
type call struct {
	*Registry
	w    http.ResponseWriter
	req  *http.Request
	has  func(Quirk) bool
	repo string

	credential string // empty when anonymous
	identified bool   // else it has yet to be challenged
	viaStorage bool
}

func (r *Registry) serve(w http.ResponseWriter, req *http.Request) {
	c := &call{Registry: r, w: w, req: req}
	var kind, reference string
	if parts := route.FindStringSubmatch(req.URL.Path); parts != nil {
		c.viaStorage, c.repo, kind, reference = parts[1] == "storage", parts[2], parts[3], parts[4]
	}
	r.locked(func() {
		r.counts.Requests++
		quirks := r.quirks
		c.has = func(quirk Quirk) bool { return quirks&quirk != 0 }
		c.identify()
	})
	switch {
	case c.faulted():
	case req.URL.Path == "/token":
		c.issueToken()
	case req.Method != http.MethodGet && req.Method != http.MethodHead:
		c.refuse(http.StatusMethodNotAllowed, "UNSUPPORTED")
	case c.viaStorage && (req.URL.Query().Get("signature") != Signature || req.Header.Get("Authorization") != ""):
		http.Error(w, "bad signature, or a second kind of authorization, for "+req.URL.String(), http.StatusBadRequest)
	case c.viaStorage && expired(req.URL):
		http.Error(w, "expired: "+req.URL.String(), http.StatusForbidden)
	case !c.viaStorage && !c.admit():
		c.challenge()
	case req.URL.Path == "/v2/":
		c.reply("application/json", []byte("{}"))
	case kind == "manifests":
		c.serveManifest(reference)
	case kind == "blobs":
		c.serveBlob(reference)
	case kind == "tags":
		c.serveTags()
	case kind == "referrers" && !c.has(NoReferrers):
		c.serveReferrers(reference)
	default:
		c.refuse(http.StatusNotFound, "NAME_UNKNOWN")
	}
}

// identify runs under the lock.
func (c *call) identify() {
	username, password, isBasic := c.req.BasicAuth()
	if isBasic {
		c.credential = username + ":" + password
	}
	if c.req.URL.Path == "/token" || c.viaStorage || c.has(Basic) {
		c.identified = true
		return
	}
	held := c.tokens[strings.TrimPrefix(c.req.Header.Get("Authorization"), "Bearer ")]
	if held == nil || (c.has(ExpiringTokens) && held.uses >= 2) {
		return
	}
	held.uses++
	c.credential, c.identified = held.credential, c.repo == "" || slices.Contains(held.scopes, c.scope())
}

func (c *call) scope() string { return "repository:" + c.repo + ":pull" }

// currentFault also returns a channel that is closed when it may have changed.
func (c *call) currentFault() (fault Fault, changed <-chan struct{}) {
	c.locked(func() {
		fault, changed = c.fault, c.changed
		if c.identified && !c.viaStorage {
			fault = cmp.Or(fault, c.faultOf[c.credential])
		}
	})
	return fault, changed
}

func (c *call) faulted() bool {
	for {
		switch fault, changed := c.currentFault(); fault {
		case Healthy:
			return false
		case Down:
			panic(http.ErrAbortHandler)
		case Hang:
			select {
			case <-changed:
			case <-c.req.Context().Done():
				panic(http.ErrAbortHandler)
			}
		default:
			c.w.Header().Set("Retry-After", "60")
			code := "UNKNOWN"
			if fault == http.StatusTooManyRequests {
				code = "TOOMANYREQUESTS"
			}
			c.refuse(int(fault), code)
			return true
		}
	}
}

// issueToken judges no credential; admit does. A refresh token is taken for a credential.
func (c *call) issueToken() {
	if c.req.Method == http.MethodPost {
		c.credential = cmp.Or(c.req.PostFormValue("refresh_token"), c.req.PostFormValue("username")+":"+c.req.PostFormValue("password"))
	}
	_ = c.req.ParseForm() // without a scope the token is good for nothing
	value, field := rand.Text(), "token"
	if c.has(AccessToken) || c.req.Method == http.MethodPost {
		field = "access_token"
	}
	c.locked(func() {
		c.tokens[value] = &token{credential: c.credential, scopes: strings.Fields(strings.Join(c.req.Form["scope"], " "))}
		c.counts.Tokens++
	})
	c.reply("application/json", fmt.Appendf(nil, `{%q: %q, "expires_in": 300}`, field, value))
}

func (c *call) admit() (admitted bool) {
	c.locked(func() {
		if c.identified && c.credential == "" && c.repo != "" {
			c.counts.Anonymous++
		}
		repo := c.repos[c.repo]
		admitted = c.identified && (repo == nil || !repo.private || slices.Contains(repo.credentials, c.credential))
	})
	// Clients that ping learn of Basic only there.
	return admitted && (c.repo != "" || c.credential != "" || !c.has(Basic))
}

func (c *call) challenge() {
	value := fmt.Sprintf(`Bearer realm="%s://%s/token",service="testregistry"`, c.scheme, c.req.Host)
	if c.repo != "" {
		value += fmt.Sprintf(",scope=%q", c.scope())
	}
	switch {
	case c.has(Basic):
		value = `Basic realm="testregistry"`
	case c.identified:
		value += `,error="insufficient_scope"`
	case c.req.Header.Get("Authorization") != "":
		value += `,error="invalid_token"`
	}
	c.w.Header().Set("Www-Authenticate", value)
	c.refuse(http.StatusUnauthorized, "UNAUTHORIZED")
}

func (c *call) refuse(status int, code string) {
	c.w.Header().Set("Content-Type", "application/json")
	c.w.WriteHeader(status)
	fmt.Fprintf(c.w, `{"errors": [{"code": %q, "message": %q}]}`, code, strings.ToLower(code))
}

func (c *call) reply(mediaType string, body []byte) {
	c.w.Header().Set("Content-Type", mediaType)
	c.w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	_, _ = c.w.Write(body) // the client may have gone
}

func (c *call) redirected(quirk Quirk) bool {
	if c.viaStorage || !c.has(quirk) {
		return false
	}
	location := c.scheme + "://" + c.StorageAddress() + "/storage" + strings.TrimPrefix(c.req.URL.Path, "/v2") + "?signature=" + Signature
	c.locked(func() {
		c.counts.Redirects++
		if c.urlLifetime > 0 {
			location += "&expires=" + strconv.FormatInt(time.Now().Add(c.urlLifetime).UnixNano(), 10)
		}
	})
	http.Redirect(c.w, c.req, location, http.StatusTemporaryRedirect)
	return true
}

func expired(signed *url.URL) bool {
	at, err := strconv.ParseInt(signed.Query().Get("expires"), 10, 64)
	return err == nil && time.Now().UnixNano() >= at
}

// view looks at the call's repository, if there is one, under the lock.
func (c *call) view(look func(*repository)) (exists bool) {
	c.locked(func() {
		exists = c.repos[c.repo] != nil
		if exists {
			look(c.repos[c.repo])
		}
	})
	return exists
}

func (c *call) serveTags() {
	var tags []string
	if !c.view(func(repo *repository) { tags = slices.Sorted(maps.Keys(repo.tags)) }) {
		c.refuse(http.StatusNotFound, "NAME_UNKNOWN")
		return
	}
	page, _ := json.Marshal(c.page(tags))
	c.reply("application/json", fmt.Appendf(nil, `{"name": %q, "tags": %s}`, c.repo, page))
}

func (c *call) serveReferrers(subject string) {
	found := map[string]v1.Descriptor{}
	c.view(func(repo *repository) {
		for _, image := range repo.referrers {
			if image.subject.String() == subject {
				entry := image.Top().descriptor()
				entry.ArtifactType = cmp.Or(image.artifactType, v1.MediaTypeImageConfig)
				found[entry.Digest.String()] = entry
			}
		}
	})
	index := v1.Index{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: v1.MediaTypeImageIndex, Manifests: []v1.Descriptor{}}
	for _, key := range c.page(slices.Sorted(maps.Keys(found))) {
		index.Manifests = append(index.Manifests, found[key])
	}
	c.reply(index.MediaType, oddJSON(index))
}

// page cuts sorted keys to what was asked for, and links to the rest.
func (c *call) page(keys []string) []string {
	query := c.req.URL.Query()
	keys = slices.DeleteFunc(keys, func(key string) bool { return key <= query.Get("last") })
	limit, _ := strconv.Atoi(query.Get("n"))
	if c.has(SmallPages) {
		limit = 2
	}
	if limit <= 0 || limit >= len(keys) {
		return keys
	}
	query.Set("last", keys[limit-1])
	c.w.Header().Set("Link", fmt.Sprintf(`<%s?%s>; rel="next"`, c.req.URL.Path, query.Encode()))
	return keys[:limit]
}
