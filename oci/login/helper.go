package login

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/docker/docker-credential-helpers/client"
	"github.com/docker/docker-credential-helpers/credentials"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

const (
	// helperTTL is short because helpers do not report when their token expires.
	helperTTL = time.Minute
	// identityTokenUser is the user name that marks a secret as an OAuth2 refresh token.
	identityTokenUser = "<token>"
)

func helperIdentity(helper, registry string, cache *resultCache) Identity {
	name := "docker-credential-" + helper
	server := registry
	if registry == "docker.io" {
		server = "https://" + dockerHubKey + "/v1/"
	}
	run := func() (result, error) {
		found, err := getFromHelper(&helperProgram{run: cache.runner.run, command: command{path: name}}, server)
		return result{credentials: found, key: registry, ttl: helperTTL}, err
	}
	return Identity{Name: "helper:" + helper + ":" + registry, Credential: func(ctx context.Context) (oci.Credential, error) {
		found, err := cache.get(ctx, []string{registry}, run)
		if err == nil && len(found) == 0 {
			err = ErrNoCredential
		}
		if err != nil {
			return oci.Credential{}, fmt.Errorf("%s for %s: %w", name, registry, err)
		}
		return found[0].credential, nil
	}}
}

// helperProgram is a client.Program that applies the runner's limits. It keeps the output and error
// of the run, because the errors of client.Get quote the output, which may hold a secret.
type helperProgram struct {
	run     func(command) ([]byte, error)
	command command
	output  []byte
	err     error
}

func (p *helperProgram) Input(input io.Reader) { p.command.input = input }

func (p *helperProgram) Output() ([]byte, error) {
	p.output, p.err = p.run(p.command)
	return p.output, p.err
}

// getFromHelper returns the helper's credential for server, or an empty keyring if it has none.
func getFromHelper(p *helperProgram, server string) (keyring, error) {
	response, err := client.Get(func(args ...string) client.Program {
		p.command.args = args
		return p
	}, server)
	switch {
	case p.err != nil && bytes.Contains(p.output, []byte(credentials.NewErrCredentialsNotFound().Error())):
		return nil, nil
	case p.err != nil && len(p.output) > 0 && !bytes.Contains(p.output, []byte("{")):
		// Helpers explain a failure on standard output. It is safe to quote unless it is JSON, which may hold a secret.
		return nil, fmt.Errorf("%w: %s", p.err, excerpt(p.output))
	case p.err != nil:
		return nil, p.err
	case err != nil:
		return nil, errors.New("its output is not JSON with Username and Secret")
	case response.Secret == "":
		return nil, nil
	case response.Username == identityTokenUser:
		return keyring{{credential: oci.Credential{IdentityToken: response.Secret}}}, nil
	default:
		return keyring{{credential: oci.Credential{Username: response.Username, Password: response.Secret}}}, nil
	}
}
