package endpoint

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

// pages follows the links from target.
func pages(t *testing.T, s *fakeBackend, target string) (all []*httptest.ResponseRecorder) {
	for target != "" {
		require.Less(t, len(all), 10)
		response := ask(s.handler(), "GET", target, "", basic...)
		require.Equal(t, http.StatusOK, response.Code)
		all = append(all, response)
		target = strings.TrimSuffix(strings.TrimPrefix(response.Header().Get("Link"), "<"), `>; rel="next"`)
	}
	return all
}

func TestTagsArePaged(t *testing.T) {
	s := newFakeBackend()
	s.tags = []string{"c", "a", "e", "b", "d"}
	for query, want := range map[string]string{"": "abcde", "n=2": "ab cd e", "n=5": "abcde", "n=2&last=a": "bc de", "last=z": "", "n=0": ""} {
		var got []string
		for _, response := range pages(t, s, "/v2/b/tags/list?ns=a.io&"+query) {
			list := decode[tagList](t, response)
			assert.Equal(t, "b", list.Name)
			assert.NotNil(t, list.Tags)
			got = append(got, strings.Join(list.Tags, ""))
		}
		assert.Equal(t, want, strings.Join(got, " "), query)
	}
	assert.Equal(t, "c", s.tags[0], "the backend's list is not ours to sort")
}

func TestReferrersAreFilteredAndPaged(t *testing.T) {
	s := newFakeBackend()
	s.referrers = `{"manifests": [{"digest": "c", "artifactType": "x/sig+json", "new": 1}, {"digest": "a", "artifactType": "x/sbom"}, {"digest": "b", "artifactType": "x/sig+json"}]}`
	target := "/v2/a.io/b/referrers/" + s.image.Digest.String() + "?"
	for query, want := range map[string]string{"": "cab|", "n=2": "ab|c|", "artifactType=x/sig+json&n=1": "b|c|", "artifactType=none": "|"} {
		var got string
		for _, response := range pages(t, s, target+query) {
			assert.Equal(t, v1.MediaTypeImageIndex, response.Header().Get("Content-Type"))
			assert.Equal(t, strings.Contains(query, "artifactType"), response.Header().Get("OCI-Filters-Applied") == "artifactType")
			index := decode[v1.Index](t, response)
			assert.NotNil(t, index.Manifests)
			for _, entry := range index.Manifests {
				got += entry.Digest.String()
			}
			got += "|"
		}
		assert.Equal(t, want, got, query)
	}
	assert.Contains(t, pages(t, s, target)[0].Body.String(), `"new":1`)
}

func TestNoReferrerPageIsLargerThanClientsRead(t *testing.T) {
	s := newFakeBackend()
	var entries []string
	for i := range 5 {
		entries = append(entries, fmt.Sprintf(`{"digest": "%d", "annotations": {"a": %q}}`, i, strings.Repeat("<", 1<<20)))
	}
	s.referrers = `{"manifests": [` + strings.Join(entries, ",") + `]}`
	listed := 0
	for _, response := range pages(t, s, "/v2/a.io/b/referrers/"+s.image.Digest.String()) {
		assert.LessOrEqual(t, response.Body.Len(), manifest.MaxSize)
		listed += len(decode[v1.Index](t, response).Manifests)
	}
	assert.Equal(t, 5, listed)
}
