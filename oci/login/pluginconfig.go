package login

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

const (
	configGroup   = "kubelet.config.k8s.io/"
	protocolGroup = "credentialprovider.kubelet.k8s.io/"
)

// provider is one entry of a CredentialProviderConfig. Unknown fields are
// ignored, so that a newer kubelet's file still loads.
type provider struct {
	Name                 string   `json:"name" yaml:"name"`
	APIVersion           string   `json:"apiVersion" yaml:"apiVersion"`
	MatchImages          []string `json:"matchImages" yaml:"matchImages"`
	DefaultCacheDuration string   `json:"defaultCacheDuration" yaml:"defaultCacheDuration"`
	Args                 []string `json:"args" yaml:"args"`
	Env                  []struct {
		Name  string `json:"name" yaml:"name"`
		Value string `json:"value" yaml:"value"`
	} `json:"env" yaml:"env"`
	TokenAttributes struct {
		RequireServiceAccount bool `json:"requireServiceAccount" yaml:"requireServiceAccount"`
	} `json:"tokenAttributes" yaml:"tokenAttributes"`

	defaultTTL time.Duration
}

// readPluginConfig reads a file, or the files of a directory in the order of their names, as the kubelet does.
func readPluginConfig(path string) ([]file, error) {
	if !isDirectory(path) {
		return readFiles(path)
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains([]string{".json", ".yaml", ".yml"}, filepath.Ext(entry.Name())) {
			paths = append(paths, filepath.Join(path, entry.Name()))
		}
	}
	if len(paths) == 0 {
		return nil, fmt.Errorf("%s has no .json, .yaml or .yml file: %w", path, os.ErrNotExist)
	}
	return readFiles(paths...)
}

func parseProviders(text []byte) ([]provider, error) {
	var config struct {
		Kind       string     `json:"kind" yaml:"kind"`
		APIVersion string     `json:"apiVersion" yaml:"apiVersion"`
		Providers  []provider `json:"providers" yaml:"providers"`
	}
	// The kubelet accepts JSON and YAML. The YAML parser reads most JSON, but not all of its escapes.
	if json.Valid(text) {
		if err := json.Unmarshal(text, &config); err != nil {
			return nil, explainJSON(text, err)
		}
	} else if err := yaml.Unmarshal(text, &config); err != nil {
		return nil, err
	}
	if config.Kind != "CredentialProviderConfig" || !knownVersion(configGroup, config.APIVersion) {
		return nil, fmt.Errorf("it is a %.60q of %.60q; want kind CredentialProviderConfig and apiVersion %sv1",
			config.Kind, config.APIVersion, configGroup)
	}
	if len(config.Providers) == 0 {
		return nil, errors.New("it lists no providers")
	}
	for i := range config.Providers {
		if err := config.Providers[i].validate(); err != nil {
			return nil, fmt.Errorf("provider %.100q: %w", config.Providers[i].Name, err)
		}
	}
	return config.Providers, nil
}

func knownVersion(group, apiVersion string) bool {
	version, inGroup := strings.CutPrefix(apiVersion, group)
	return inGroup && (version == "v1" || version == "v1beta1" || version == "v1alpha1")
}

// validate checks the provider and sets defaultTTL.
func (p *provider) validate() error {
	var err error
	p.defaultTTL, err = time.ParseDuration(p.DefaultCacheDuration)
	switch {
	case !programName.MatchString(p.Name):
		return errors.New("its name must be that of a file in the plugin directory")
	case !knownVersion(protocolGroup, p.APIVersion):
		return fmt.Errorf("its apiVersion is %.60q; want %sv1", p.APIVersion, protocolGroup)
	case len(p.MatchImages) == 0:
		return errors.New("it has no matchImages")
	case err != nil || p.defaultTTL < 0:
		return fmt.Errorf("its defaultCacheDuration is %.40q; want one such as 12h or 0s", p.DefaultCacheDuration)
	}
	return nil
}
