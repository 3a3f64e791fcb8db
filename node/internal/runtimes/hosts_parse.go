package runtimes

import (
	"bytes"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

const (
	hostsName = "hosts.toml"
	// fallbackDir covers every registry that has no directory of its own.
	fallbackDir = "_default"
)

type hostsFile struct {
	hostEntry
	Server string               `toml:"server"`
	Hosts  map[string]hostEntry `toml:"host"`

	// order has the keys of Hosts in the order of the file, which is the order in which containerd tries them.
	order []string
	// firstTable is the offset of the line that starts the first table, where the top-level keys end.
	firstTable int
}

// hostEntry is the settings of one host. A field has the type any where containerd accepts a string or a list.
type hostEntry struct {
	Capabilities []string       `toml:"capabilities"`
	CA           any            `toml:"ca"`
	Client       any            `toml:"client"`
	SkipVerify   bool           `toml:"skip_verify"`
	Header       map[string]any `toml:"header"`
	OverridePath bool           `toml:"override_path"`
	// Rewrite is known only to the containerd of k3s and RKE2.
	Rewrite map[string]string `toml:"rewrite"`
}

func parseHosts(text []byte) (hostsFile, error) {
	file := hostsFile{firstTable: len(text)}
	if err := decodeTOML(text, &file); err != nil {
		return file, err
	}
	bare := bytes.TrimPrefix(text, []byte(byteOrderMark))
	var parser unstable.Parser
	parser.Reset(bare)
	for parser.NextExpression() {
		table := parser.Expression()
		if table.Kind != unstable.Table && table.Kind != unstable.ArrayTable {
			continue
		}
		var key []string
		for parts := table.Key(); parts.Next(); {
			key = append(key, string(parts.Node().Data))
			line := bytes.LastIndexByte(bare[:parts.Node().Raw.Offset], '\n') + 1
			file.firstTable = min(file.firstTable, len(text)-len(bare)+line)
		}
		if len(key) > 1 && key[0] == "host" && !slices.Contains(file.order, key[1]) {
			file.order = append(file.order, key[1])
		}
	}
	return file, parser.Error()
}

// texts flattens a string or a list of them.
func texts(value any) (all []string) {
	switch value := value.(type) {
	case string:
		return []string{value}
	case []any:
		for _, item := range value {
			all = append(all, texts(item)...)
		}
	}
	return all
}

// clientFiles returns pairs of certificate and key. One file may hold both.
func (e hostEntry) clientFiles() (pairs [][2]string) {
	items, isList := e.Client.([]any)
	if !isList {
		items = []any{e.Client}
	}
	for _, item := range items {
		if names := texts(item); len(names) > 0 {
			pairs = append(pairs, [2]string{names[0], names[len(names)-1]})
		}
	}
	return pairs
}

// certificatesIn reads a directory in Docker's layout, as containerd does when there is no hosts.toml.
func certificatesIn(root fs.FS, dir string) hostEntry {
	var cas, clients []any
	entries, _ := fs.ReadDir(root, dir) // a directory that cannot be listed has none
	for _, entry := range entries {
		switch name := entry.Name(); path.Ext(name) {
		case ".crt":
			cas = append(cas, name)
		case ".cert":
			key := strings.TrimSuffix(name, ".cert") + ".key"
			if !exists(root, path.Join(dir, key)) {
				key = name
			}
			clients = append(clients, []any{name, key})
		}
	}
	return hostEntry{CA: cas, Client: clients}
}
