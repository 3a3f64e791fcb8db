//go:build e2e

package compat

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/surface"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/version"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// isolatedShell runs programs in a network namespace of their own, so that a default address reaches nothing on the machine.
func isolatedShell(t *testing.T) shell {
	_, hosts := mesh.Hosts(t, 1)
	return newShell(t, hosts[0])
}

// commands returns the command at path and all below it.
func commands(sh shell, v version.Version, path ...string) []surface.Command {
	help := sh.output(v.Program(path[0]), slices.Concat(path[1:], []string{"--help"})...)
	command, err := surface.ParseHelp(path, strings.ReplaceAll(help, sh.home, "$HOME"))
	require.NoError(sh.t, err)
	all := []surface.Command{command}
	for _, name := range command.Subcommands {
		if name != "help" {
			all = append(all, commands(sh, v, slices.Concat(path, []string{name})...)...)
		}
	}
	return all
}

func TestCompatSurfaceFlags(t *testing.T) {
	compareSurfaces(t, func(t *testing.T, observed, _ version.Version) surface.Surface {
		found, sh := surface.Surface{}, isolatedShell(t)
		programs, err := os.ReadDir(filepath.Join(observed.Source, "cmd"))
		require.NoError(t, err)
		for _, program := range programs {
			binary := observed.Program(program.Name())
			if _, err := os.Stat(binary); err != nil {
				continue // a directory of shared code
			}
			help := sh.run(binary, "--help")
			if help.exitCode != 0 { // kuik-pause has no flags
				found["exit code of "+program.Name()+" --help"] = strconv.Itoa(help.exitCode)
				continue
			}
			for _, command := range commands(sh, observed, program.Name()) {
				found.AddCommand(command)
				misused := sh.run(binary, slices.Concat(command.Path[1:], []string{"--no-such-flag"})...)
				found[fmt.Sprintf("exit code of %s --no-such-flag", command)] = strconv.Itoa(misused.exitCode)
			}
		}
		return found
	})
}

// A variable that is read shows in the error for a value that its flag cannot take. The next test has flags that take any text.
func TestCompatSurfaceEnvironment(t *testing.T) {
	compareSurfaces(t, func(t *testing.T, observed, release version.Version) surface.Surface {
		found, sh := surface.Surface{}, isolatedShell(t)
		for _, command := range commands(sh, release, "kuik-peer") {
			arguments := slices.Clone(command.Path[1:])
			if command.NeedsArgument {
				arguments = append(arguments, "argument")
			}
			// Should a variable be ignored, the command runs. It must then end at once, and leave the machine's containerd alone.
			for _, flag := range command.Flags {
				if flag.Name == "secret-file" || flag.Name == "host-root" {
					arguments = append(arguments, "--"+flag.Name, "absent")
				}
			}
			for _, flag := range command.Flags {
				if flag.Type == "string" || flag.Type == "list" || flag.Name == "help" {
					continue
				}
				variable := "KUIK_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
				ran := sh.with(variable+"=invalid").run(observed.Program("kuik-peer"), arguments...)
				if strings.Contains(ran.stderr, variable) {
					found[fmt.Sprintf("variable %s of %s", variable, command)] = fmt.Sprintf("exit code %d if invalid", ran.exitCode)
				}
			}
		}
		return found
	})
}

func TestCompatSurfacePeerSetUpByEnvironment(t *testing.T) {
	version.EachRelease(t, func(t *testing.T, release, checkout version.Version) {
		for _, v := range []version.Version{release, checkout} {
			sh, peer := isolatedShell(t), v.Program("kuik-peer")
			data := filepath.Join(sh.home, "data")
			inPod := sh.with("KUIK_NAME=named", "KUIK_ZONE=zoned", "KUIK_DATA_DIR="+data, "KUIK_STATUS_LISTEN=127.0.0.1:8438",
				"KUIK_ALLOWED_REGISTRY=a.example,b.example", "KUIK_PROBE_SOCKET=probe.sock")
			process, err := proc.Start(sh.host, filepath.Join(sh.home, "peer.log"), inPod.command(t.Context(), peer, "serve"))
			require.NoError(t, err)
			t.Cleanup(process.Kill)
			require.NoError(t, process.AwaitReady(t.Context(), func(ctx context.Context) error {
				_, err := proc.Output(sh.host, inPod.command(ctx, peer, "probe"))
				return err
			}), v.Name)

			// Beside the peer, commands find its address and its secret through the peer's own variables.
			assert.Contains(t, inPod.run(peer, "pull", "c.example/app:v1").stderr, "--allowed-registry", v.Name)
			outside := sh.with("KUIK_ADDR=127.0.0.1:8438", "KUIK_SECRET_FILE="+filepath.Join(data, "secret"), "KUIK_OUTPUT=json")
			outside.output(peer, "drain", "--cancel")
			var status api.Status
			require.NoError(t, json.Unmarshal([]byte(outside.run(peer, "status").stdout), &status), v.Name)
			require.Len(t, status.Peers, 1, v.Name)
			assert.Equal(t, "named", status.Peers[0].Name, v.Name)
			assert.Equal(t, "zoned", status.Peers[0].Zone, v.Name)
		}
	})
}

// recorder runs one program of a version, and records the exit code of each command line and the JSON that it prints.
type recorder struct {
	shell  shell
	found  surface.Surface
	binary string
	// flags are added to each command line. They differ from run to run, and are not part of what is recorded.
	flags []string
}

// record takes a command line without quotes. Its circumstances tell it from other runs of the same line.
func (r recorder) record(line, circumstances string) result {
	r.shell.t.Helper()
	ran := r.shell.run(r.binary, slices.Concat(strings.Fields(line), r.flags)...)
	name := strings.TrimSpace(fmt.Sprintf("'%s %s' %s", filepath.Base(r.binary), line, circumstances))
	r.found["exit code of "+name] = strconv.Itoa(ran.exitCode)
	if strings.HasSuffix(line, "json") && (ran.exitCode == 0 || ran.stdout != "") {
		require.NoError(r.shell.t, r.found.AddJSON(name, []byte(ran.stdout)))
	}
	return ran
}

// succeed is record for a command line that shows nothing of interest unless it works.
func (r recorder) succeed(line string) {
	r.shell.t.Helper()
	ran := r.record(line, "")
	require.Zero(r.shell.t, ran.exitCode, "%s %s: %s%s", r.binary, line, ran.stdout, ran.stderr)
}

func TestCompatSurfaceOfflineCommands(t *testing.T) {
	compareSurfaces(t, func(t *testing.T, observed, release version.Version) surface.Surface {
		found, sh := surface.Surface{}, isolatedShell(t)
		program := func(name string) recorder { return recorder{shell: sh, found: found, binary: observed.Program(name)} }

		peer := program("kuik-peer")
		peer.succeed("version -o json")
		peer.succeed("unregister --host-root . --containerd-hosts / -o json")
		for _, line := range []string{"no-such-command", "pull", "status", "token", "probe --probe-socket absent", "serve --replicas -1"} {
			peer.record(line, "with no peer")
		}

		controller := program("kuik-controller")
		controller.succeed("version")
		for _, line := range []string{"no-such-command", "dependents --kubeconfig absent", "serve --log-level loud"} {
			controller.record(line, "with no cluster")
		}

		program("kuik-pause").succeed("copy")
		program("kuik-pause").record("absent/copy", "")

		// The scenario is the release's, as a user would have saved it.
		scenario := newShell(t, netlab.Local()).output(release.Program("kuik-sim"), "examples", "zone-outage")
		require.NoError(t, os.WriteFile(filepath.Join(sh.home, "saved.yaml"), []byte(scenario), 0o600))
		sim := program("kuik-sim")
		sim.succeed("run saved.yaml --nodes 12 --compare --json")
		sim.succeed("sweep saved.yaml --nodes 12 --replicas 3 --seeds 2 --target 50% --confidence 50% --json")
		for _, line := range []string{"no-such-command", "run", "run absent.yaml", "snapshot"} {
			sim.record(line, "")
		}
		for line := range strings.Lines(sh.output(sim.binary, "examples")) {
			found["example scenario "+strings.Fields(line)[0]] = ""
		}
		return found
	})
}
