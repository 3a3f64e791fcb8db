package scenario

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/hbollon/go-edlib"
	"go.yaml.in/yaml/v3"
)

const (
	maxProblems   = 10
	maxNameLength = 400
	// maxVisits bounds the work that YAML aliases can cause, since they can expand a small file exponentially.
	maxVisits = 4_000_000
	maxMerges = 8
)

// reader walks a YAML tree, and collects what is wrong with it.
type reader struct {
	file     string
	problems []problem
	visits   int
}

type problem struct {
	line int
	text string
}

func (r *reader) failf(at *yaml.Node, format string, args ...any) {
	if p := (problem{at.Line, fmt.Sprintf(format, args...)}); !r.spent() && !slices.Contains(r.problems, p) {
		r.problems = append(r.problems, p)
	}
}

func (r *reader) spent() bool { return len(r.problems) >= maxProblems || r.visits > maxVisits }

func (r *reader) err() error {
	if r.visits > maxVisits {
		return fmt.Errorf("%s: its aliases expand to more than %d values; use fewer", r.file, maxVisits)
	}
	slices.SortStableFunc(r.problems, func(a, b problem) int { return a.line - b.line })
	var all []error
	for _, p := range r.problems {
		all = append(all, fmt.Errorf("%s:%d: %s", r.file, p.line, p.text))
	}
	return errors.Join(all...)
}

func (r *reader) follow(n *yaml.Node) *yaml.Node {
	r.visits++
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

// field is a key of a mapping, and how to read its value.
type field struct {
	key  string
	read func(r *reader, n *yaml.Node)
}

// mapping reads the fields in the order given, and returns the keys that were there.
func (r *reader) mapping(n *yaml.Node, what string, fields ...field) (given []string) {
	keys := make([]string, len(fields))
	for i, f := range fields {
		keys[i] = f.key
	}
	values := map[string]*yaml.Node{}
	for _, e := range r.entries(n, what, 0) {
		switch key := e.key.Value; {
		case slices.Contains(keys, key):
			values[key] = e.value
		case key != "" && unicode.IsDigit(rune(key[0])):
			r.failf(e.key, "unknown key %q in %s; a comma ends a value here, so write numbers without one", clip(key), what)
		case strings.Contains(key, ":"):
			r.failf(e.key, "unknown key %q in %s; put a space after the colon", clip(key), what)
		default:
			r.failf(e.key, "unknown key %q in %s; %s", clip(key), what, suggest(key, keys))
		}
	}
	for _, f := range fields {
		if value := values[f.key]; value != nil {
			given = append(given, f.key)
			f.read(r, value)
		}
	}
	return given
}

type entry struct{ key, value *yaml.Node }

// entries lists a mapping's keys, those merged in with << first.
func (r *reader) entries(n *yaml.Node, what string, depth int) []entry {
	n = r.follow(n)
	if r.spent() || isNull(n) {
		return nil
	}
	if n.Kind != yaml.MappingNode || depth > maxMerges {
		r.failf(n, "%s must be keys with values, like {key: value}", what)
		return nil
	}
	var merged, own []entry
	lines := map[string]int{}
	for pair := range slices.Chunk(n.Content, 2) {
		key := r.follow(pair[0])
		value := r.follow(pair[1])
		switch line, repeated := lines[key.Value]; {
		case key.Tag == "!!merge" && value.Kind == yaml.SequenceNode:
			for _, source := range slices.Backward(value.Content) {
				merged = append(merged, r.entries(source, what, depth+1)...)
			}
		case key.Tag == "!!merge":
			merged = append(merged, r.entries(value, what, depth+1)...)
		case repeated:
			r.failf(key, "%q is also on line %d; give it once", clip(key.Value), line)
		default:
			lines[key.Value] = key.Line
			own = append(own, entry{key, value})
		}
	}
	return append(merged, own...)
}

// require reports missing keys. It reports none if the number of problems has grown past problemsBefore,
// because the new problem, such as a misspelt key, may be the cause.
func (r *reader) require(n *yaml.Node, what string, problemsBefore int, given []string, keys ...string) {
	for _, key := range keys {
		if len(r.problems) == problemsBefore && !slices.Contains(given, key) {
			r.failf(n, "%s needs %q", what, key)
		}
	}
}

// list reads each item. A lone value is a list of one.
func list(key string, limit int, read func(n *yaml.Node)) field {
	return field{key, func(r *reader, n *yaml.Node) {
		items := n.Content
		if isNull(n) {
			return
		}
		if n.Kind != yaml.SequenceNode {
			items = []*yaml.Node{n}
		}
		if len(items) > limit {
			r.failf(n, "%s has %d entries, and the limit is %d", key, len(items), limit)
			return
		}
		for _, item := range items {
			item = r.follow(item)
			if !r.spent() {
				read(item)
			}
		}
	}}
}

// value is a field whose scalar is parsed into a variable.
func value[T any](key string, into *T, parse func(string) (T, error)) field {
	return field{key, func(r *reader, n *yaml.Node) {
		text := strings.Join(strings.Fields(n.Value), " ")
		if n.Kind != yaml.ScalarNode || isNull(n) || text == "" {
			r.failf(n, "%s needs a single value", key)
		} else if parsed, err := parse(text); err != nil {
			r.failf(n, "%s: %q: %v", key, clip(text), err)
		} else {
			*into = parsed
		}
	}}
}

func parseName(text string) (string, error) {
	if len(text) > maxNameLength || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return "", fmt.Errorf("give at most %d printable characters", maxNameLength)
	}
	return text, nil
}

// oneOf returns a parser that accepts only the known names.
func oneOf(kind string, known []string) func(string) (string, error) {
	return func(text string) (string, error) {
		if !slices.Contains(known, text) {
			return "", fmt.Errorf("unknown %s; %s", kind, suggest(text, known))
		}
		return text, nil
	}
}

func clip(text string) string {
	const most = 60
	if runes := []rune(text); len(runes) > most {
		return string(runes[:most]) + "…"
	}
	return text
}

// suggest returns a hint for an unknown name: the closest choice if one is close, and otherwise the list of choices.
func suggest(text string, choices []string) string {
	const shown = 16
	switch {
	case len(choices) == 0:
		return "the file has none"
	case len(choices) > shown:
		return suggestAmong(text, choices, "use one of "+strings.Join(choices[:shown], ", ")+", …")
	default:
		return suggestAmong(text, choices, "use one of "+strings.Join(choices, ", "))
	}
}

// suggestAmong proposes the choice that is fewest insertions, deletions, changes and swaps away from text.
// If none is close, it returns otherwise.
func suggestAmong(text string, choices []string, otherwise string) string {
	typed := strings.ToLower(clip(text))
	length := utf8.RuneCountInString(typed)
	best := ""
	least := min(length, length/3+2)
	for _, choice := range choices {
		if d := edlib.OSADamerauLevenshteinDistance(typed, strings.ToLower(clip(choice))); d < least {
			best = choice
			least = d
		}
	}
	if best == "" {
		return otherwise
	}
	return fmt.Sprintf("did you mean %q?", best)
}
