package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// asProgram makes the test binary behave as kuik-pause.
const asProgram = "KUIK_PAUSE_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func command(t *testing.T, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Env = append(os.Environ(), asProgram+"=1")
	return cmd
}

func TestItReplacesACopyThatIsRunning(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pause")
	install := func() {
		t.Helper()
		if output, err := command(t, os.Args[0], path).CombinedOutput(); err != nil {
			t.Fatalf("copying to %s: %v: %s", path, err, output)
		}
	}
	install()
	running := command(t, path)
	if err := running.Start(); err != nil {
		t.Fatal(err)
	}
	install()
	_ = running.Process.Kill() // Wait shows whether it was still running
	if err := running.Wait(); running.ProcessState.Exited() {
		t.Errorf("the copy exited without a signal: %v", err)
	}
}

func TestBadArgumentsAreExplained(t *testing.T) {
	for _, tc := range []struct {
		args []string
		code int
		want string
	}{
		{[]string{"--help"}, 2, "kuik-pause PATH"},
		{[]string{"one", "two"}, 2, "kuik-pause PATH"},
		{[]string{filepath.Join(t.TempDir(), "missing", "pause")}, 1, "no such file"},
	} {
		output, err := command(t, os.Args[0], tc.args...).CombinedOutput()
		var exit *exec.ExitError
		if !errors.As(err, &exit) || exit.ExitCode() != tc.code || !strings.Contains(string(output), tc.want) {
			t.Errorf("%q: %v, %q; want exit code %d and %q", tc.args, err, output, tc.code, tc.want)
		}
	}
}
