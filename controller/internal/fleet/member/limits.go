package member

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Limits restrict what a member accepts from its hub. The zero value accepts everything.
type Limits struct {
	repositories []*regexp.Regexp
	namespaces   []string
}

// NewLimits takes regular expressions, one of which must match the whole of a repository's full name.
func NewLimits(patterns, namespaces []string) (Limits, error) {
	limits := Limits{namespaces: namespaces}
	for _, pattern := range patterns {
		// The pattern is compiled by itself first, because an unbalanced one such as a)|(b would escape the anchors.
		if _, err := regexp.Compile(pattern); err != nil {
			return limits, fmt.Errorf("%q is not a regular expression (%w); write .* where a shell would have *", pattern, err)
		}
		whole, err := regexp.Compile("^(?:" + pattern + ")$")
		if err != nil {
			return limits, fmt.Errorf("%q cannot match a whole name: %w", pattern, err)
		}
		limits.repositories = append(limits.repositories, whole)
	}
	return limits, nil
}

func (l Limits) allowNamespace(name string) bool {
	return len(l.namespaces) == 0 || slices.Contains(l.namespaces, name)
}

func (l Limits) allowRepository(repository ref.Repository) error {
	matches := func(pattern *regexp.Regexp) bool { return pattern.MatchString(repository.String()) }
	if len(l.repositories) > 0 && !slices.ContainsFunc(l.repositories, matches) {
		return fmt.Errorf("%s is not among the member's fleet.member.allowedImages", repository)
	}
	return nil
}

func (l Limits) allowSet(assignment link.Assignment) error {
	if !l.allowNamespace(assignment.Namespace) {
		return fmt.Errorf("%s is not among the member's fleet.member.allowedNamespaces", assignment.Namespace)
	}
	for _, name := range assignment.Spec.Images {
		image, err := ref.Parse(name)
		if err == nil {
			err = l.allowRepository(image.Repository)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
