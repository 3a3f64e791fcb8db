package runtimes

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const defaultHostsDir = "/etc/containerd/certs.d"

type containerd struct {
	socket, config string
	// generated is set if a distribution writes the config file, so that it exists wherever that distribution runs.
	generated bool
}

type containerdConfig struct {
	Imports []string `toml:"imports"`
	Plugins struct {
		Oldest  imagesPlugin `toml:"cri"`
		Before2 imagesPlugin `toml:"io.containerd.grpc.v1.cri"`
		Since2  imagesPlugin `toml:"io.containerd.cri.v1.images"`
	} `toml:"plugins"`
}

type imagesPlugin struct {
	Registry struct {
		ConfigPath string `toml:"config_path"`
	} `toml:"registry"`
}

// configPath returns containerd's config_path: the directories that it searches for the host settings
// of the kubelet's pulls. A value in an imported file overrides the importing file's.
func configPath(root fs.FS, file string) (setting string, _ error) {
	files := []string{file}
	for next := 0; next < len(files); next++ {
		var config containerdConfig
		if err := readTOML(root, files[next], &config); err != nil {
			return "", err
		}
		plugins := config.Plugins
		setting = cmp.Or(plugins.Since2.Registry.ConfigPath, plugins.Before2.Registry.ConfigPath,
			plugins.Oldest.Registry.ConfigPath, setting)
		for _, pattern := range config.Imports {
			if !path.IsAbs(pattern) {
				pattern = path.Join(path.Dir(files[next]), pattern)
			}
			matches, _ := fs.Glob(root, relative(pattern)) // containerd does not start with a bad pattern
			files = append(files, slices.DeleteFunc(matches, func(name string) bool { return slices.Contains(files, name) })...)
		}
	}
	return setting, nil
}

// check looks for host settings that would send the endpoint's pulls elsewhere. With none, containerd can pull from it.
func (c containerd) check(root fs.FS, endpoint string) api.Check {
	setting, err := configPath(root, c.config)
	if err != nil {
		return unreadable(c.config, err)
	}
	return checkHosts(root, strings.Split(cmp.Or(setting, defaultHostsDir), ":"), endpoint)
}

func checkHosts(root fs.FS, dirs []string, endpoint string) api.Check {
	name, found := hostsFileFor(root, dirs, endpoint)
	var hosts hostsFile
	if found {
		if err := readTOML(root, name, &hosts); err != nil {
			return unreadable(name, err)
		}
	}
	cure := fmt.Sprintf(`Give the endpoint its own %s, with only: server = "http://%s"`,
		path.Join(dirs[0], endpoint, "hosts.toml"), endpoint)
	mirrors := slices.Sorted(maps.Keys(hosts.Hosts))
	others := slices.DeleteFunc(slices.Clone(mirrors), func(mirror string) bool { return leadsTo(mirror, endpoint) })
	switch {
	case hosts.Server != "" && !leadsTo(hosts.Server, endpoint) && len(others) == len(mirrors):
		return finding(api.ResultFailed, cure, "containerd never asks %s: /%s sets another server, %s", endpoint, name, site(hosts.Server))
	case len(others) > 0:
		return finding(api.ResultWarning, cure, "containerd also asks %s for the images of %s, with the pods' credentials, by /%s",
			site(others[0]), endpoint, name)
	default:
		return finding(api.ResultOK, "", "containerd's settings let it pull from %s", endpoint)
	}
}
