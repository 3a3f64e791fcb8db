package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/kuik-mesh/kuik-mesh/cmd/internal/cli"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

const (
	maxStatusSize = 256 << 20
	unzoned       = "default"
)

// snapshot is the status of a live mesh, plus the link rates that the status does not include.
type snapshot struct {
	status         api.Status
	images         api.Images
	link, upstream string
}

func snapshotCommand() *cobra.Command {
	var s snapshot
	var addr, secretFile, statusFile, imagesFile string
	cmd := &cobra.Command{
		Use:   "snapshot",
		Short: "Print a scenario that starts from a live mesh",
		Long: "Print a scenario with a live mesh's peers, zones, caches, images and holders, and an outage to edit.\n" +
			"It asks a peer, or reads what 'kuik-peer status -o json' and 'kuik-peer images -o json' printed.",
		Example: "  kuik-sim snapshot --link 25Gbit > mine.yaml\n" +
			"  kuik-sim snapshot --status status.json --images images.json | kuik-sim run -",
		Args: atMost(0),
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			for _, flag := range []string{"link", "upstream"} {
				if _, err := scenario.ParseRate(cmd.Flag(flag).Value.String()); err != nil {
					return cli.Misuse(cmd, "--%s %q: %w", flag, cmd.Flag(flag).Value, err)
				}
			}
			switch {
			case (statusFile == "") != (imagesFile == ""):
				return cli.Misuse(cmd, "--status and --images go together")
			case statusFile != "":
				err = errors.Join(readJSON(statusFile, "status", "peers", &s.status), readJSON(imagesFile, "images", "images", &s.images))
			default:
				err = s.ask(cmd.Context(), addr, secretFile)
			}
			if err != nil {
				return err
			}
			text, err := s.scenario()
			if err != nil {
				return err
			}
			// Print the scenario even if it is invalid, because the user can usually fix it by removing parts.
			_, err = io.WriteString(cmd.OutOrStdout(), text)
			if err == nil {
				_, err = scenario.Parse("the snapshot", strings.NewReader(text))
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&addr, "addr", "localhost:7438", "a peer's status port")
	flags.StringVar(&secretFile, "secret-file", "", "the mesh secret, needed to read from another host")
	flags.StringVar(&statusFile, "status", "", "read the status from this `file` instead")
	flags.StringVar(&imagesFile, "images", "", "and the images from this `file`")
	flags.StringVar(&s.link, "link", "10Gbit", "the `rate` of each node's link")
	flags.StringVar(&s.upstream, "upstream", "1Gbit", "the `rate` of the link to upstream")
	return cmd
}

func (s *snapshot) ask(ctx context.Context, addr, secretFile string) (err error) {
	var ring secret.Ring
	if secretFile != "" {
		ring, err = secret.Load(secretFile)
		if err != nil {
			return err
		}
	}
	client := api.NewClient(strings.TrimSuffix(strings.TrimPrefix(addr, "http://"), "/"), ring)
	s.status, err = client.Status(ctx)
	if err == nil {
		s.images, err = client.Images(ctx)
	}
	return err
}

// readJSON decodes the saved output of a kuik-peer command. The presence of key shows that it is from the right command.
func readJSON[T any](path, command, key string, into *T) error {
	file, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("--%s: %w", command, err)
	}
	defer file.Close()
	// PowerShell saves what it redirects as UTF-16.
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(file, maxStatusSize), unicode.BOMOverride(transform.Nop)))
	var keys map[string]json.RawMessage
	err = cmp.Or(err, json.Unmarshal(text, &keys), json.Unmarshal(text, into))
	if err == nil && keys[key] == nil {
		err = fmt.Errorf("it has no %q", key)
	}
	if err != nil {
		return fmt.Errorf("--%s %s: %w; save the output of 'kuik-peer %s -o json' there", command, path, err, command)
	}
	return nil
}

func quoted(names []string) string {
	all := make([]string, len(names))
	for i, name := range names {
		all[i] = strconv.Quote(name)
	}
	return strings.Join(all, ", ")
}

func commonest[T cmp.Ordered](counts map[T]int) (best T) {
	for _, value := range slices.Sorted(maps.Keys(counts)) {
		if counts[value] > counts[best] {
			best = value
		}
	}
	return best
}

func (s *snapshot) scenario() (string, error) {
	peers := slices.DeleteFunc(slices.Clone(s.status.Peers), func(p api.Peer) bool { return p.State == "dead" || p.State == "left" })
	if len(peers) == 0 {
		return "", errors.New("the status lists no live peer; take it from a peer that is running")
	}
	var b strings.Builder
	b.WriteString("# A mesh's status has no link rates and no layers. Check the rates. Each image is one layer\n" +
		"# here, so layers that images share are counted for each of them.\n")
	if len(s.images.Silent) > 0 {
		fmt.Fprintf(&b, "# These peers did not answer, so their replicas are missing: %s.\n", quoted(s.images.Silent))
	}
	fmt.Fprintf(&b, "title: %q\n", "An outage in the mesh of "+cmp.Or(s.status.Name, peers[0].Name))
	inZone := s.writeZones(&b, peers)
	fmt.Fprintf(&b, "upstream: {link: %s}\n", s.upstream)
	s.writeImages(&b, peers)
	b.WriteString("events:\n  - {at: 0s, upstream: down}\n")
	if len(inZone) > 1 {
		fmt.Fprintf(&b, "  - {at: 1m, kill: {zone: %q}}\n", commonest(inZone))
	} else if len(peers) > 1 {
		b.WriteString("  - {at: 1m, kill: {nodes: 1}}\n")
	}
	b.WriteString("  - {at: 2m, pull: all, nodes: 1}\n")
	return b.String(), nil
}

func (s *snapshot) writeZones(b *strings.Builder, peers []api.Peer) (inZone map[string]int) {
	type pool struct {
		zone     string
		capacity int64
	}
	pools := map[pool][]string{}
	inZone = map[string]int{}
	for _, peer := range peers {
		key := pool{cmp.Or(peer.Zone, unzoned), peer.Capacity}
		pools[key] = append(pools[key], peer.Name)
		inZone[key.zone]++
	}
	b.WriteString("zones:\n")
	byZoneAndCapacity := func(a, b pool) int { return cmp.Or(cmp.Compare(a.zone, b.zone), cmp.Compare(a.capacity, b.capacity)) }
	for _, key := range slices.SortedFunc(maps.Keys(pools), byZoneAndCapacity) {
		fmt.Fprintf(b, "  - {name: %q, link: %s, ", key.zone, s.link)
		if key.capacity > 0 {
			fmt.Fprintf(b, "disk: %s, ", exactSize(key.capacity))
		}
		fmt.Fprintf(b, "names: [%s]}\n", quoted(pools[key]))
	}
	return inZone
}

// exactSize formats a size without rounding, because a peer's exact capacity affects placement.
func exactSize(bytes int64) string {
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for ; bytes%1024 == 0 && len(units) > 1; units = units[1:] {
		bytes /= 1024
	}
	return fmt.Sprint(bytes, units[0])
}

func (s *snapshot) writeImages(b *strings.Builder, peers []api.Peer) {
	live := map[string]bool{}
	factors := map[int]int{}
	for _, peer := range peers {
		live[peer.Name] = true
	}
	for _, image := range s.images.Images {
		if !image.Pinned {
			factors[image.Wanted]++
		}
	}
	replicas := cmp.Or(commonest(factors), scenario.Default().Peer.Replicas)
	fmt.Fprintf(b, "replicas: %d\nimages:\n", replicas)
	if len(s.images.Images) == 0 {
		b.WriteString("  - {name: example, layers: [500MB], cached: true}   # the mesh has no images yet\n")
	}
	listed := map[string]bool{}
	for _, image := range s.images.Images {
		// A digest with two tags is one image.
		key := scenario.Repository(image.Name) + "@" + cmp.Or(image.Digest, image.Name)
		if listed[key] || listed[image.Name] {
			continue
		}
		listed[key], listed[image.Name] = true, true
		fmt.Fprintf(b, "  - {name: %q, layers: [%s]", image.Name, exactSize(max(image.Size, 1)))
		if image.Pinned && image.Wanted != replicas && image.Wanted > 0 {
			fmt.Fprintf(b, ", replicas: %d", image.Wanted)
		} else if image.Pinned {
			b.WriteString(", pinned: true")
		}
		if holders := slices.DeleteFunc(slices.Clone(image.Holders), func(name string) bool { return !live[name] }); len(holders) > 0 {
			fmt.Fprintf(b, ", holders: [%s]", quoted(holders))
		}
		b.WriteString("}\n")
	}
}
