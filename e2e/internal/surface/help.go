package surface

import (
	"fmt"
	"regexp"
	"strings"
)

// Command is what the --help of one command says.
type Command struct {
	// Path is the program's name, followed by those of the subcommands.
	Path        []string
	Subcommands []string
	// Flags includes the inherited ones.
	Flags []Flag
	// NeedsArgument is whether the usage line names an argument that is not optional.
	NeedsArgument bool
}

// Flag is one line of a command's help. The Type of a boolean is empty, and that of a choice is like "text|json".
type Flag struct{ Name, Shorthand, Type, Default string }

// ParseHelp reads a help text in the form that cobra prints.
func ParseHelp(path []string, help string) (Command, error) {
	flagLine := regexp.MustCompile(`^ +(?:-(\w), )?--([\w-]+)(?: (\S+))?  .*?(?: \(default ([^)]*)\))?$`)
	requiredArgument := regexp.MustCompile(` [A-Z]`)
	command := Command{Path: path}
	var section string
	for line := range strings.SplitSeq(help, "\n") {
		switch {
		case !strings.HasPrefix(line, " "):
			section = line
		case section == "Usage:":
			command.NeedsArgument = command.NeedsArgument || requiredArgument.MatchString(line)
		case strings.HasSuffix(section, "Commands:"):
			command.Subcommands = append(command.Subcommands, strings.Fields(line)[0])
		case strings.HasSuffix(section, "Flags:"):
			if match := flagLine.FindStringSubmatch(line); match != nil {
				command.Flags = append(command.Flags, Flag{Shorthand: match[1], Name: match[2], Type: match[3], Default: match[4]})
			}
		}
	}
	if len(command.Flags) == 0 {
		return command, fmt.Errorf("the help of %s lists no flag, not even --help:\n%s", command, help)
	}
	return command, nil
}

func (c Command) String() string { return strings.Join(c.Path, " ") }

// AddCommand records a command and its flags.
func (s Surface) AddCommand(command Command) {
	s["command "+command.String()] = ""
	for _, flag := range command.Flags {
		name := fmt.Sprintf("flag %s --%s", command, flag.Name)
		s[name+", default"] = flag.Default
		if flag.Shorthand != "" {
			s[name+", shorthand"] = flag.Shorthand
		}
		if !strings.Contains(flag.Type, "|") {
			s[name+", type"] = flag.Type
			continue
		}
		for choice := range strings.SplitSeq(flag.Type, "|") {
			s[name+", choice "+choice] = ""
		}
	}
}
