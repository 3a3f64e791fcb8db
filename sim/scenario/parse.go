package scenario

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

var syntaxErrorPattern = regexp.MustCompile(`^yaml: (?:line ([0-9]+): )?`)

// parser builds a Scenario, and knows the names that its parts may refer to.
type parser struct {
	reader
	Scenario
	zones, pools, nodes, imageNames []string
	inZone                          map[string]int
	named                           map[string]bool // of nodes
	layers                          map[string]int64
	// images maps each image's name to its index, and the name of an entry with a count to the indexes of all its images.
	images map[string][]int
}

// Parse reads a scenario. Its errors start with the file's name and, where there is one, the line.
func Parse(file string, source io.Reader) (*Scenario, error) {
	root, err := decode(file, source)
	if err != nil {
		return nil, err
	}
	p := &parser{
		reader: reader{file: file}, Scenario: Default(),
		inZone: map[string]int{}, named: map[string]bool{}, layers: map[string]int64{}, images: map[string][]int{},
	}
	p.top(root)
	if err := p.err(); err != nil {
		return nil, err
	}
	slices.SortStableFunc(p.Events, func(a, b Event) int { return cmp.Compare(a.At, b.At) })
	if err := p.checkLimits(); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return &p.Scenario, nil
}

func decode(file string, source io.Reader) (root *yaml.Node, _ error) {
	text, err := io.ReadAll(io.LimitReader(source, maxFileSize+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than the limit of %d MiB; check that it is a scenario", file, maxFileSize>>20)
	}
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && root == nil:
			return nil, fmt.Errorf("%s is empty; 'kuik-sim examples' has scenarios to start from", file)
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, syntaxError(file, text, err)
		case len(document.Content) == 0 || isNull(document.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("%s:%d: a second document starts here; keep one scenario in a file", file, document.Line)
		default:
			root = document.Content[0]
		}
	}
}

func syntaxError(file string, text []byte, err error) error {
	cause, cure := err.Error(), "check the indentation, brackets and quotes there and on the line before"
	if parts := syntaxErrorPattern.FindStringSubmatch(cause); parts != nil {
		cause = cause[len(parts[0]):]
		if parts[1] != "" {
			file += ":" + parts[1]
		}
	}
	switch {
	case strings.Contains(cause, "UTF-") || strings.Contains(cause, "control characters"):
		cure = "save it as UTF-8 text"
	case bytes.Contains(text, []byte("\n\t")):
		cure = "indent with spaces, not tabs"
	case bytes.Contains(text, []byte("\u00a0")):
		cure = "replace its no-break spaces with plain ones"
	}
	return fmt.Errorf("%s: not valid YAML (%s); %s", file, cause, cure)
}

func (p *parser) top(n *yaml.Node) {
	p.mapping(n, "a scenario",
		value("title", &p.Title, parseName),
		list("zones", maxNodes, func(n *yaml.Node) { p.Pools = append(p.Pools, p.pool(n, "a zone", "name")) }),
		field{"upstream", p.upstream},
		value("replicas", &p.Peer.Replicas, parseCountOrAll),
		value("repairDelay", &p.Peer.RepairDelay, parseDuration),
		value("peerTimeout", &p.Peer.Timeout, between(10*time.Millisecond, time.Minute)),
		value("backgroundRate", &p.Peer.BackgroundRate, ParseRate),
		value("meteredUpstream", &p.Peer.MeteredUpstream, parseBool),
		field{"model", p.model},
		field{"layers", p.sharedLayers},
		list("images", maxImages, p.image),
		value("until", &p.Until, between(time.Millisecond, maxTime)),
		field{"events", p.events},
	)
	switch {
	case len(p.problems) > 0:
	case len(p.Pools) == 0:
		p.failf(n, "a scenario needs zones, like zones: [{name: a, nodes: 10}]")
	case len(p.Images) == 0:
		p.failf(n, "a scenario needs images, like images: [{name: app, layers: [1GB]}]")
	}
}

func between(least, most time.Duration) func(string) (time.Duration, error) {
	return func(text string) (time.Duration, error) {
		d, err := parseDuration(text)
		if err == nil && (d < least || d > most) {
			err = fmt.Errorf("give a time from %s to %s", least, most)
		}
		return d, err
	}
}

// pool reads an entry of zones, or a join. A join inherits the settings that it omits from its zone's first entry.
func (p *parser) pool(n *yaml.Node, what, zoneKey string) Pool {
	before := len(p.problems)
	pool := defaultPool()
	var uplink Rate
	given := p.mapping(n, what,
		field{zoneKey, func(r *reader, n *yaml.Node) {
			value(zoneKey, &pool.Zone, parseName).read(r, n)
			first := slices.IndexFunc(p.Pools, func(other Pool) bool { return other.Zone == pool.Zone })
			if first >= 0 && zoneKey == "zone" {
				pool = p.Pools[first]
				pool.Nodes = 0
				pool.Name = ""
				pool.Names = nil
			}
		}},
		value("nodes", &pool.Nodes, parseCount),
		value("link", &pool.Link, ParseRate),
		value("disk", &pool.Disk, parseSize),
		value("diskSpeed", &pool.DiskSpeed, ParseRate),
		value("uplink", &uplink, ParseRate),
		value("pool", &pool.Name, parseName),
		list("names", maxNodes, func(n *yaml.Node) {
			var name string
			value("names", &name, parseName).read(&p.reader, n)
			pool.Names = append(pool.Names, name)
		}),
	)
	pool.Nodes = cmp.Or(pool.Nodes, len(pool.Names))
	if len(pool.Names) > pool.Nodes {
		p.failf(n, "%s has %d names for %d nodes; leave nodes out", what, len(pool.Names), pool.Nodes)
	} else if pool.Nodes == 0 {
		p.require(n, what, before, given, "nodes")
	}
	p.require(n, what, before, given, zoneKey)
	// Misspelling a zone must not quietly make a new one.
	if zoneKey == "zone" && pool.Zone != "" && !slices.Contains(p.zones, pool.Zone) && !slices.Contains(given, "link") {
		p.failf(n, "zone: %q: unknown zone (a new one needs its link); %s", pool.Zone, suggest(pool.Zone, p.zones))
	}
	for _, other := range p.Pools {
		if other.Zone == pool.Zone && uplink != 0 && other.Uplink != 0 && other.Uplink != uplink {
			p.failf(n, "zone %q has another uplink above; give it once", pool.Zone)
		}
	}
	pool.Uplink = cmp.Or(uplink, pool.Uplink)
	p.register(n, pool)
	return pool
}

func (p *parser) register(n *yaml.Node, pool Pool) {
	if len(p.nodes)+pool.Nodes > maxNodes {
		p.failf(n, "this makes %d nodes, and the limit is %d; use fewer", len(p.nodes)+pool.Nodes, maxNodes)
		return
	}
	if p.inZone[pool.Zone] == 0 && pool.Zone != "" {
		p.zones = append(p.zones, pool.Zone)
	}
	if pool.Name != "" && !slices.Contains(p.pools, pool.Name) {
		p.pools = append(p.pools, pool.Name)
	}
	for i := range pool.Nodes {
		p.inZone[pool.Zone]++
		name := NodeName(pool.Zone, p.inZone[pool.Zone])
		if i < len(pool.Names) {
			name = pool.Names[i]
		}
		if p.named[name] && name != "" {
			p.failf(n, "two nodes are named %q; rename one", name)
		}
		p.named[name] = true
		p.nodes = append(p.nodes, name)
	}
}

func (p *parser) upstream(_ *reader, n *yaml.Node) {
	u := &p.Upstream
	p.mapping(n, "upstream",
		value("link", &u.Link, ParseRate),
		value("latency", &u.Latency, between(0, 10*time.Second)),
		value("limit", &u.Limit, func(text string) (Frequency, error) {
			f, err := parseFrequency(text)
			if err == nil && (f.Percent || f.Count < 1) {
				err = errors.New("give a number of manifest downloads in a time, such as 100/6h")
			}
			return f, err
		}),
	)
}

func (p *parser) model(_ *reader, n *yaml.Node) {
	m := &p.Model
	brief := between(0, time.Second)
	p.mapping(n, "model",
		value("latency", &m.Latency, brief),
		value("zoneLatency", &m.ZoneLatency, brief),
		value("relay", &m.Relay, brief),
		value("call", &m.Call, brief),
		value("handshake", &m.Handshake, brief),
		value("start", &m.Start, between(0, time.Minute)),
		value("detection", &m.Detection, between(time.Millisecond, time.Hour)),
		value("lookup", &m.Lookup, between(time.Microsecond, time.Minute)),
		value("efficiency", &m.Efficiency, parsePercent),
		value("layersAtOnce", &m.LayersAtOnce, parseCount),
	)
}

func (p *parser) sharedLayers(r *reader, n *yaml.Node) {
	for _, e := range p.entries(n, "layers", 0) {
		var size int64
		value(clip(e.key.Value), &size, parseSize).read(r, e.value)
		p.layers[e.key.Value] = size
	}
}

func (p *parser) layer(text string) (Layer, error) {
	if size, shared := p.layers[text]; shared {
		return Layer{Name: text, Size: size}, nil
	}
	if strings.IndexAny(text, "0123456789.-") != 0 {
		return Layer{}, fmt.Errorf("it is no size, and no name under layers; %s",
			suggestAmong(text, slices.Sorted(maps.Keys(p.layers)), "give a size such as 600MB"))
	}
	size, err := parseSize(text)
	return Layer{Size: size}, err
}

func (p *parser) image(n *yaml.Node) {
	before := len(p.problems)
	count := 0
	var image Image
	given := p.mapping(n, "an image",
		value("name", &image.Name, parseName),
		list("layers", maxLayers, func(n *yaml.Node) {
			var layer Layer
			value("layers", &layer, p.layer).read(&p.reader, n)
			if layer.Name == "" || !slices.Contains(image.Layers, layer) {
				image.Layers = append(image.Layers, layer)
			}
		}),
		value("replicas", &image.Replicas, parseCountOrAll),
		value("pinned", &image.Pinned, parseBool),
		value("count", &count, parseCount),
		value("cached", &image.Cached, parseBool),
		list("holders", maxNodes, func(n *yaml.Node) {
			var holder string
			value("holders", &holder, p.node).read(&p.reader, n)
			image.Holders = append(image.Holders, holder)
		}),
	)
	p.require(n, "an image", before, given, "name", "layers")
	if len(p.problems) == before && len(image.Layers) == 0 {
		p.failf(n, "image %q needs at least one layer", image.Name)
	}
	// In a real mesh, only a pin can give an image its own number of replicas.
	image.Pinned = image.Pinned || image.Replicas > 0
	image.Cached = image.Cached || len(image.Holders) > 0
	if len(p.Images)+max(count, 1) > maxImages {
		p.failf(n, "this makes %d images, and the limit is %d; use fewer", len(p.Images)+max(count, 1), maxImages)
		return
	}
	if count == 0 {
		p.addImage(n, image)
		return
	}
	group := make([]int, count)
	for i := range group {
		group[i] = len(p.Images) + i
	}
	p.nameImages(n, image.Name, group)
	for i := range group {
		one := image
		one.Name = fmt.Sprintf("%s-%d", image.Name, i+1)
		p.addImage(n, one)
	}
}

func (p *parser) addImage(n *yaml.Node, image Image) {
	p.nameImages(n, image.Name, []int{len(p.Images)})
	p.Images = append(p.Images, image)
}

func (p *parser) nameImages(n *yaml.Node, name string, indexes []int) {
	if p.images[name] != nil && name != "" {
		p.failf(n, "two images are named %q; rename one", name)
	}
	p.images[name] = indexes
	p.imageNames = append(p.imageNames, name)
}

func (p *parser) node(name string) (string, error) {
	if p.named[name] {
		return name, nil
	}
	return oneOf("node", p.nodes)(name)
}
