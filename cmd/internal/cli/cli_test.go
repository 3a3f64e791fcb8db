package cli

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyAWrongCommandLineIsAUsageError(t *testing.T) {
	run := func(line string) error {
		root := &cobra.Command{Use: "tool"}
		root.AddCommand(&cobra.Command{
			Use: "status", Args: cobra.NoArgs,
			RunE: func(*cobra.Command, []string) error { return io.ErrUnexpectedEOF },
		})
		root.SetArgs(strings.Fields(line))
		return Execute(Root(root))
	}
	for line, message := range map[string]string{
		"statsu":        `there is no command "statsu", but there is "status"; see 'tool --help'`,
		"other":         `there is no command "other"; see 'tool --help'`,
		"status --nope": "unknown flag: --nope; see 'tool status --help'",
		"status extra":  `unknown command "extra" for "tool status"; see 'tool status --help'`,
	} {
		err := run(line)
		require.EqualError(t, err, message)
		_, misused := errors.AsType[UsageError](err)
		assert.True(t, misused, line)
	}
	assert.Equal(t, io.ErrUnexpectedEOF, run("status"))
}
