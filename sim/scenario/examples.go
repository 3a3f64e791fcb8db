package scenario

import (
	"embed"
	"fmt"
	"strings"
)

//go:embed examples/*.yaml
var examples embed.FS

// Examples names the ready-made scenarios.
func Examples() []string {
	files, _ := examples.ReadDir("examples") // reading an embedded directory cannot fail
	names := make([]string, len(files))
	for i, file := range files {
		names[i] = strings.TrimSuffix(file.Name(), ".yaml")
	}
	return names
}

// Example returns the text of the named scenario.
func Example(name string) (string, error) {
	text, err := examples.ReadFile("examples/" + name + ".yaml")
	if err != nil {
		return "", fmt.Errorf("there is no example %q; %s", clip(name), suggest(name, Examples()))
	}
	return string(text), nil
}
