package upstream

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"golang.org/x/net/http/httpguts"
)

var challenges = map[string]*challenge{
	`Bearer realm="https://a/t",service="s",scope="repository:a:pull,push"`: {bearer: true, realm: "https://a/t", service: "s",
		scope: "repository:a:pull,push"},
	`bearer Realm = https://a/t?x=1 , SERVICE="q\"x"`: {bearer: true, realm: "https://a/t?x=1", service: `q"x`},
	`Basic realm="a, Bearer b", Bearer realm="r"`:     {bearer: true, realm: "r"},
	`Negotiate YWJj==, Basic realm="r"`:               {},
	`Bearer service="no realm"`:                       nil,
	``:                                                nil,
}

func TestParseChallenge(t *testing.T) {
	for line, want := range challenges {
		assert.Equal(t, want, parseChallenge(http.Header{"Www-Authenticate": {line}}), line)
	}
}

var links = map[string]string{
	`</v2/a/tags/list?last=b&n=2>; rel="next"`:                   "/v2/a/tags/list?last=b&n=2",
	`<p>; rel=prev, <n?a=1,2>; title="x, <y>" ; REL="last next"`: "n?a=1,2",
	`<a>; title="rel=next"`:                                      "",
	`<a; rel=next`:                                               "",
}

func TestParseNextLink(t *testing.T) {
	for line, want := range links {
		assert.Equal(t, want, parseNextLink([]string{"<first>; rel=first", line}), line)
	}
}

func TestParseContentRange(t *testing.T) {
	for header, want := range map[string]string{
		"bytes 5-9/10": "5 10 true", "bytes 5-9/*": "5 -1 true", "bytes */10": "-1 10 true",
		"bytes 5-10/10": "-1 -1 false", "bytes 9-5/10": "-1 -1 false", "5-9/10": "-1 -1 false", "": "-1 -1 false",
	} {
		first, _, size, ok := parseContentRange(header)
		assert.Equal(t, want, fmt.Sprint(first, size, ok), header)
	}
}

func TestParseRetryAfter(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	for value, want := range map[string]time.Duration{
		"60": time.Minute, "Tue, 01 Jan 2030 00:02:00 GMT": 2 * time.Minute, "Mon, 01 Jan 2029 00:00:00 GMT": 0,
		"99999999999999": maxRetryAfter, "-1": 0, "soon": 0,
	} {
		assert.Equal(t, want, parseRetryAfter(value, now), value)
	}
}

func FuzzHeaders(f *testing.F) {
	for line := range challenges {
		f.Add(line)
	}
	for line := range links {
		f.Add(line)
	}
	f.Add("bytes 5-9/10")
	f.Add("Tue, 01 Jan 2030 00:02:00 GMT")
	f.Fuzz(func(t *testing.T, line string) {
		if c := parseChallenge(http.Header{"Www-Authenticate": {line}}); c != nil {
			require.Equal(t, c.bearer, c.realm != "")
		}
		if line != "" {
			quoted := strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(line)
			require.Equal(t, &challenge{bearer: true, realm: line},
				parseChallenge(http.Header{"Www-Authenticate": {`Bearer realm="` + quoted + `"`}}))
		}
		require.Contains(t, line, parseNextLink([]string{line}))
		if first, _, size, ok := parseContentRange(line); ok {
			require.True(t, size < 0 || first < size)
		}
		wait := parseRetryAfter(line, time.Unix(1e9, 0))
		require.True(t, wait >= 0 && wait <= maxRetryAfter)
	})
}

func FuzzDocumentsAndSettings(f *testing.F) {
	f.Add(`{"tags": ["a", "b", 3], "manifests": [{}], "mediaType": "a/b"}`, "docker.io=https://m.example/v2/hub/")
	f.Add(`{"tags": null}`, "*.example:5000")
	f.Fuzz(func(t *testing.T, document, setting string) {
		for _, field := range []string{"tags", "manifests"} {
			entries, _ := repoClient{}.appendEntries(nil, []byte(document), field, 2)
			require.LessOrEqual(t, len(entries), 2)
			for _, entry := range entries {
				require.True(t, json.Valid(entry))
			}
		}
		mediaType, _ := manifest.Identify("", []byte(document))
		require.True(t, httpguts.ValidHeaderFieldValue(mediaType))

		// New sends nothing, and these settings name no file.
		for _, config := range []Config{{Mirrors: []string{setting}}, {Allowed: []string{setting}}, {Insecure: []string{setting}}} {
			if client, err := New(config); err == nil {
				require.Len(t, config.Mirrors, len(client.mirrors))
				require.Len(t, config.Allowed, len(client.allowed))
				client.Close()
			}
		}
	})
}
