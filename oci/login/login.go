// Package login finds a peer's own credentials for a repository: in a Docker
// config file, from its credential helpers, and from the kubelet's credential
// provider plugins.
package login

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// ErrNoCredential means that a helper or plugin ran, and has no credential for the repository.
var ErrNoCredential = errors.New("no credential for this repository")

// Config names the files. Each is optional.
type Config struct {
	// DockerConfig is a config.json, or a directory with one.
	DockerConfig string
	// PluginConfig is the kubelet's CredentialProviderConfig, or a directory of
	// them, and PluginDir the directory with the programs that it names.
	PluginConfig, PluginDir string
	// PluginsOptional makes New log and ignore plugins that are missing or broken,
	// because they may be installed on only some of a cluster's nodes.
	PluginsOptional bool
	Log             *slog.Logger
}

// Identity is one source of a credential of the peer's own.
type Identity struct {
	// Name is the same on every peer with this configuration, and does not change
	// when a token is rotated. It is not secret.
	Name string
	// Credential may run a program. Cancelling the context does not stop the
	// program, so that the result of a slow one is still cached.
	Credential func(context.Context) (oci.Credential, error)
}

// Keychain finds the identities for a repository. It is safe for concurrent use.
type Keychain struct {
	docker  *watched[dockerSource]
	plugins *watched[[]*plugin]
}

// New reads the files, and fails if one is missing or broken. Later edits are
// picked up, except broken ones.
func New(config Config) (*Keychain, error) {
	log := cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	if (config.PluginConfig == "") != (config.PluginDir == "") {
		return nil, errors.New("credential provider plugins need both --credential-provider-config and --credential-provider-dir, " +
			"with the values that the kubelet has")
	}
	var keychain Keychain
	var err error
	runner := newRunner()
	if config.DockerConfig != "" {
		keychain.docker, err = watch(log, func() ([]file, error) { return readDockerConfig(config.DockerConfig) },
			func(files []file) (dockerSource, error) { return newDockerSource(files[0], runner) })
		if err != nil {
			return nil, fmt.Errorf("the Docker config: %w", err)
		}
	}
	if config.PluginConfig != "" {
		// A relative name without a slash would be looked for on PATH.
		dir, err := filepath.Abs(config.PluginDir)
		if err == nil {
			keychain.plugins, err = watch(log, func() ([]file, error) { return readPluginConfig(config.PluginConfig) },
				func(files []file) ([]*plugin, error) { return newPlugins(files, dir, runner, log) })
		}
		if err != nil {
			if !config.PluginsOptional {
				return nil, fmt.Errorf("the credential provider config: %w", err)
			}
			log.Warn("this node's credential plugins are not used; images that need them will come from their registries", "reason", err)
		}
	}
	return &keychain, nil
}

// For lists the identities to try, in order. It runs no program.
func (k *Keychain) For(repo ref.Repository) []Identity {
	var identities []Identity
	if k.docker != nil {
		identities = k.docker.current().identities(repo)
	}
	if k.plugins != nil {
		for _, p := range k.plugins.current() {
			if p.matches(repo) {
				identities = append(identities, p.identity(repo))
			}
		}
	}
	return identities
}

func isDirectory(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
