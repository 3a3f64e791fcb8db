package main

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// The exit codes. Scripts rely on them, so they must not change.
const (
	exitFailed   = 1
	exitUsage    = 2
	exitNoPeer   = 3
	exitNoAccess = 4
	exitTimedOut = 5
)

const exitCodesHelp = `Exit codes:
  0  done, or healthy
  1  it failed, or the mesh is not healthy
  2  the command line is wrong
  3  no peer answers at --addr
  4  the mesh secret is missing or wrong
  5  --timeout has passed`

var (
	// errReported makes a command fail without another message, when it has already printed what is wrong.
	errReported = errors.New("reported")
	errTimedOut = errors.New("--timeout has passed")
)

type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

func misuse(cmd *cobra.Command, format string, args ...any) error {
	return usageError{fmt.Errorf("%w; see '%s --help'", fmt.Errorf(format, args...), cmd.CommandPath())}
}

// markMisuse turns what cobra finds wrong with a command line into usage errors.
func markMisuse(cmd *cobra.Command) {
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error { return misuse(cmd, "%w", err) })
	if check := cmd.Args; check != nil {
		cmd.Args = func(cmd *cobra.Command, args []string) error {
			if err := check(cmd, args); err != nil {
				return misuse(cmd, "%w", err)
			}
			return nil
		}
	}
	for _, sub := range cmd.Commands() {
		markMisuse(sub)
	}
}

func exitCode(err error) int {
	_, misused := errors.AsType[usageError](err)
	var status int
	if refusal, refused := errors.AsType[*api.Error](err); refused {
		status = refusal.Status
	}
	switch {
	case err == nil:
		return 0
	case misused:
		return exitUsage
	case errors.Is(err, errTimedOut):
		return exitTimedOut
	case errors.Is(err, api.ErrNoPeer):
		return exitNoPeer
	case errors.Is(err, api.ErrNoSecret) || status == http.StatusUnauthorized || status == http.StatusForbidden:
		return exitNoAccess
	default:
		return exitFailed
	}
}
