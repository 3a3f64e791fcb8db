package login

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/docker/cli/cli/config/types"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/internal/textfile"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// DockerConfig is a parsed config.json, .dockerconfigjson or .dockercfg.
type DockerConfig struct {
	credentials keyring
	helpers     map[string]string // by registry
	store       string            // the helper for every other registry
}

// String keeps the credentials out of whatever prints a DockerConfig.
func (c DockerConfig) String() string { return fmt.Sprintf("[%d credentials]", len(c.credentials)) }

// GoString does the same for %#v.
func (c DockerConfig) GoString() string { return c.String() }

// ParseDockerConfig reads both the current format and the legacy one, which is
// the bare "auths" object. Its errors quote no secret.
//
// It does not use Docker's configfile.LoadFromReader, which rejects files that
// the kubelet accepts: unpadded base64, an empty user name, the legacy format.
func ParseDockerConfig(text []byte) (DockerConfig, error) {
	if len(text) > textfile.MaxSize {
		return DockerConfig{}, fmt.Errorf("it has %d bytes; the limit is %d", len(text), textfile.MaxSize)
	}
	text = textfile.Decode(text)
	var wire struct {
		Auths       map[string]types.AuthConfig `json:"auths"`
		CredHelpers map[string]string           `json:"credHelpers"`
		CredsStore  string                      `json:"credsStore"`
	}
	if err := json.Unmarshal(text, &wire); err != nil {
		return DockerConfig{}, explainJSON(text, err)
	}
	if wire.Auths == nil {
		// This is the legacy format, or the current one without "auths". So values that are not credentials
		// are no error: Unmarshal skips them and continues.
		_ = json.Unmarshal(text, &wire.Auths)
	}
	credentials := map[string]oci.Credential{}
	for key, auth := range wire.Auths {
		var err error
		credentials[key], err = decodeAuth(auth)
		if err != nil {
			return DockerConfig{}, fmt.Errorf("the entry for %.100q: %w", cleanKey(key), err)
		}
	}
	config := DockerConfig{credentials: newKeyring(credentials), helpers: map[string]string{}, store: strings.TrimSpace(wire.CredsStore)}
	for key, helper := range wire.CredHelpers {
		host, _ := splitPath(cleanKey(key))
		if registry, err := ref.ParseRegistry(host); err == nil { // an invalid host can match no image
			config.helpers[registry] = strings.TrimSpace(helper)
		}
	}
	return config, nil
}

// decodeAuth prefers the "auth" field to "username" and "password", as Docker and the kubelet do.
func decodeAuth(a types.AuthConfig) (oci.Credential, error) {
	credential := oci.Credential{Username: a.Username, Password: a.Password, IdentityToken: a.IdentityToken, RegistryToken: a.RegistryToken}
	encoded := strings.TrimRight(strings.Join(strings.Fields(a.Auth), ""), "=")
	if encoded == "" {
		return credential, nil
	}
	pair, err := base64.RawStdEncoding.DecodeString(encoded)
	// `echo user:password | base64` encodes a line ending too.
	username, password, paired := strings.Cut(strings.TrimRight(string(pair), "\r\n"), ":")
	if err != nil || !paired {
		return oci.Credential{}, errors.New(`"auth" must be USER:PASSWORD in base64`)
	}
	credential.Username, credential.Password = username, password
	return credential, nil
}

// explainJSON replaces an error of encoding/json, which may quote a secret, with one that gives only the line.
func explainJSON(text []byte, err error) error {
	line := func(offset int64) int {
		return 1 + bytes.Count(text[:min(max(offset-1, 0), int64(len(text)))], []byte("\n"))
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("it is not valid JSON at line %d", line(syntax.Offset))
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		kind, _, _ := strings.Cut(mismatch.Value, " ")
		return fmt.Errorf("line %d has a JSON %s where none belongs", line(mismatch.Offset), kind)
	}
	return errors.New("it is not valid JSON")
}

// Match returns the credentials that the kubelet would try for a repository, in its
// order. It runs no helper.
func (c DockerConfig) Match(repo ref.Repository) []oci.Credential {
	var credentials []oci.Credential
	for _, e := range c.credentials.match(repo) {
		credentials = append(credentials, e.credential)
	}
	return credentials
}

func readDockerConfig(path string) ([]file, error) {
	if !isDirectory(path) {
		return readFiles(path)
	}
	for _, name := range []string{"config.json", ".dockerconfigjson", ".dockercfg"} {
		if files, err := readFiles(filepath.Join(path, name)); !errors.Is(err, os.ErrNotExist) {
			return files, err
		}
	}
	return nil, fmt.Errorf("%s has no config.json, .dockerconfigjson or .dockercfg: %w", path, os.ErrNotExist)
}

// dockerSource is one version of the Docker config file, with the cached results of its helpers.
type dockerSource struct {
	config  DockerConfig
	results *resultCache
}

func newDockerSource(f file, runner *runner) (dockerSource, error) {
	config, err := ParseDockerConfig(f.text)
	if err != nil {
		return dockerSource{}, fmt.Errorf("%s: %w", f.path, err)
	}
	for _, helper := range append(slices.Collect(maps.Values(config.helpers)), config.store) {
		if helper != "" && !programName.MatchString(helper) {
			return dockerSource{}, fmt.Errorf(
				"%s: helper %.100q must be the end of a program's name, such as ecr-login for docker-credential-ecr-login", f.path, helper)
		}
	}
	return dockerSource{config: config, results: newResultCache(runner)}, nil
}

func (d dockerSource) identities(repo ref.Repository) []Identity {
	var identities []Identity
	helper, named := d.config.helpers[repo.Registry]
	if !named {
		helper = d.config.store
	}
	if helper != "" {
		identities = append(identities, helperIdentity(helper, repo.Registry, d.results))
	}
	for _, e := range d.config.credentials.match(repo) {
		// The user name is hashed because some registries take a token there.
		user := sha256.Sum256([]byte(e.credential.Username))
		identities = append(identities, Identity{
			Name:       fmt.Sprintf("docker-config:%s:%x", e.key, user[:6]),
			Credential: func(context.Context) (oci.Credential, error) { return e.credential, nil },
		})
	}
	return identities
}
