package runtimes

import (
	"cmp"
	"fmt"
	"io/fs"

	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const registriesConf = "etc/containers/registries.conf"

type registriesFile struct {
	Registries []registryEntry `toml:"registry"`
}

type registryEntry struct {
	Prefix   string `toml:"prefix"`
	Location string `toml:"location"`
	Insecure bool   `toml:"insecure"`
	Blocked  bool   `toml:"blocked"`
}

// checkCRIO looks for the registries.conf entry that allows plain HTTP to the endpoint. Without it CRI-O
// requires TLS, even on localhost. An entry in a later file replaces one in an earlier file.
func checkCRIO(root fs.FS, endpoint string) api.Check {
	dropIns, _ := fs.Glob(root, registriesConf+".d/*.conf") // the pattern is valid
	var entry registryEntry
	var source string
	for _, name := range append([]string{registriesConf}, dropIns...) {
		var file registriesFile
		if err := readTOML(root, name, &file); err != nil {
			return unreadable(name, err)
		}
		for _, candidate := range file.Registries {
			if cmp.Or(candidate.Prefix, candidate.Location) == endpoint {
				entry, source = candidate, name
			}
		}
	}
	cure := fmt.Sprintf(`Put these three lines in /%s, and reload CRI-O: [[registry]], location = %q, insecure = true`,
		cmp.Or(source, registriesConf+".d/kuik-mesh.conf"), endpoint)
	switch {
	case entry.Blocked:
		return finding(api.ResultFailed, cure, "CRI-O is told to block %s, by /%s", endpoint, source)
	case cmp.Or(entry.Location, endpoint) != endpoint:
		return finding(api.ResultFailed, cure, "CRI-O asks %s in place of %s, by /%s", entry.Location, endpoint, source)
	case !entry.Insecure:
		return finding(api.ResultFailed, cure, "CRI-O will not speak plain HTTP with %s", endpoint)
	default:
		return finding(api.ResultOK, "", "CRI-O may speak plain HTTP with %s, by /%s", endpoint, source)
	}
}
