package surface

import (
	"context"
	"fmt"
	"io/fs"
	"mime"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
)

// Paths returns "/" and every string literal in a source tree's programs that could be the path of a route.
// AddRoutes finds out which of them a server has.
func Paths(source string) ([]string, error) {
	literal := regexp.MustCompile(`"(?:[A-Z]+ )?((?:/[a-z][a-z0-9-]*)+)"`)
	tree := os.DirFS(source)
	paths := []string{"/"}
	err := fs.WalkDir(tree, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") || strings.HasPrefix(name, "e2e/") {
			return err
		}
		text, err := fs.ReadFile(tree, name)
		for _, match := range literal.FindAllSubmatch(text, -1) {
			paths = append(paths, string(match[1]))
		}
		return err
	})
	slices.Sort(paths)
	return slices.Compact(paths), err
}

// AddRoutes sends an empty GET and an empty POST for each path to the server at the URL base.
// It records the status and the media type of each route that exists.
func (s Surface) AddRoutes(ctx context.Context, server string, client *http.Client, base string, paths []string) error {
	for _, path := range paths {
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			request, err := http.NewRequestWithContext(ctx, method, base+path, nil)
			if err != nil {
				return err
			}
			response, err := client.Do(request)
			if err != nil {
				return err
			}
			response.Body.Close()
			if response.StatusCode == http.StatusNotFound || response.StatusCode == http.StatusMethodNotAllowed {
				continue
			}
			mediaType, _, _ := mime.ParseMediaType(response.Header.Get("Content-Type")) // empty if there is none
			s[fmt.Sprintf("route %s %s of %s", method, path, server)] = fmt.Sprintf("%d %s", response.StatusCode, mediaType)
		}
	}
	return nil
}
