package scenario

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

const defaultDowntime = 2 * time.Minute

var (
	actionKeys = []string{"pull", "push", "upstream", "kill", "revive", "join", "partition", "heal", "churn"}
	pullKeys   = []string{"nodes", "zone", "pool", "node", "over", "batch", "again"}
)

// events reads the joins first, so that any event may name their zones, pools and nodes.
func (p *parser) events(key string, n *yaml.Node) {
	joins := map[*yaml.Node]Join{}
	p.list(key, maxEvents, func(n *yaml.Node) {
		for _, e := range p.entries(n, "an event", 0) {
			if e.key.Value == "join" {
				joins[e.value] = Join{p.pool(e.value, "join", "zone")}
			}
		}
	}).read(key, n)
	p.list(key, maxEvents, func(n *yaml.Node) { p.event(n, joins) }).read(key, n)
}

func (p *parser) event(n *yaml.Node, joins map[*yaml.Node]Join) {
	r := &p.reader
	before := len(p.problems)
	var event Event
	var push Push
	var state UpstreamState
	pull := Pull{Selector: Selector{Nodes: All}}
	action := func(key string, read func(n *yaml.Node) Action) field {
		return field{key, func(_ string, n *yaml.Node) { event.Action = read(n) }}
	}
	given := p.mapping(n, "an event", append([]field{
		value(r, "at", &event.At, parseDuration),
		p.imageList("pull", &pull.Images),
		p.imageList("push", &push.Images),
		value(r, "upstream", &state, func(text string) (UpstreamState, error) {
			state, err := oneOf("state", []string{string(Up), string(Down), string(Silent)})(strings.ToLower(text))
			return UpstreamState(state), err
		}),
		action("kill", func(n *yaml.Node) Action {
			var kill Kill
			p.selection(n, "kill", &kill.Selector, value(r, "process", &kill.Process, parseBool))
			return kill
		}),
		action("revive", func(n *yaml.Node) Action {
			var revive Revive
			p.selection(n, "revive", &revive.Selector, value(r, "wiped", &revive.Wiped, parseBool))
			return revive
		}),
		action("join", func(n *yaml.Node) Action { return joins[n] }),
		action("partition", func(n *yaml.Node) Action {
			var partition Partition
			p.selection(n, "partition", &partition.Selector, value(r, "offline", &partition.Offline, parseBool))
			return partition
		}),
		action("heal", func(n *yaml.Node) Action {
			if yes, _ := parseBool(n.Value); !yes && n.Value != "all" {
				p.failf(n, "heal ends every partition; write heal: all")
			}
			return Heal{}
		}),
		action("churn", p.churn),
		value(r, "over", &pull.Over, parseDuration),
		value(r, "batch", &pull.Batch, parseCount),
		value(r, "again", &pull.Again, parseBool),
		value(r, "nodes", &pull.Nodes, parseCountOrAll),
	}, p.places(&pull.Selector)...)...)
	p.require(n, "an event", before, given, "at")
	if len(p.problems) > before {
		return
	}
	actions := slices.DeleteFunc(slices.Clone(given), func(key string) bool { return !slices.Contains(actionKeys, key) })
	stray := slices.IndexFunc(given, func(key string) bool { return slices.Contains(pullKeys, key) })
	switch {
	case len(actions) == 0:
		p.failf(n, "an event needs one of %s", strings.Join(actionKeys, ", "))
	case len(actions) > 1:
		p.failf(n, "an event has both %s and %s; make them two events", actions[0], actions[1])
	case p.Until > 0 && event.At >= p.Until:
		p.failf(n, "this event is at %s, and the run ends at %s; raise until, or leave it out", event.At, p.Until)
	case actions[0] == "pull":
		event.Action = pull
	case stray >= 0:
		p.failf(n, "only pull has %q beside it; the settings of %s go within its braces", given[stray], actions[0])
	case actions[0] == "push":
		event.Action = push
	case actions[0] == "upstream":
		event.Action = state
	}
	p.Events = append(p.Events, event)
}

func (p *parser) imageList(key string, into *[]int) field {
	list := p.list(key, maxImages, func(n *yaml.Node) {
		var indexes []int
		value(&p.reader, key, &indexes, p.imagesNamed).read(key, n)
		p.visits += len(indexes)
		*into = append(*into, indexes...)
	})
	return field{key, func(key string, n *yaml.Node) {
		before := len(p.problems)
		list.read(key, n)
		if len(*into) == 0 && len(p.problems) == before {
			p.failf(n, "%s needs the name of an image", key)
		}
	}}
}

func (p *parser) imagesNamed(name string) (indexes []int, _ error) {
	indexes = p.images[name]
	if indexes != nil {
		return indexes, nil
	}
	if name != "all" {
		return nil, fmt.Errorf("unknown image; %s", suggest(name, p.imageNames))
	}
	for i := range p.Images {
		indexes = append(indexes, i)
	}
	return indexes, nil
}

func (p *parser) places(s *Selector) []field {
	r := &p.reader
	return []field{
		value(r, "zone", &s.Zone, oneOf("zone", p.zones)),
		value(r, "pool", &s.Pool, oneOf("pool", p.pools)),
		value(r, "node", &s.Node, p.node),
	}
}

// selection reads a selector. "all" or a number is short for {nodes: ...}.
func (p *parser) selection(n *yaml.Node, what string, s *Selector, option field) {
	r := &p.reader
	before := len(p.problems)
	count := value(r, "nodes", &s.Nodes, parseCountOrAll)
	if _, err := parseCountOrAll(n.Value); err == nil {
		count.read(what, n)
		return
	}
	holders := value(r, "holdersOf", &s.HoldersOf, func(name string) (string, error) {
		indexes, err := p.imagesNamed(name)
		if err == nil && (len(indexes) == 0 || p.Images[indexes[0]].Name != name) {
			err = fmt.Errorf("that stands for %d images; name one", len(indexes))
		}
		return name, err
	})
	p.mapping(n, what, append(p.places(s), count, holders, option)...)
	if *s == (Selector{}) && len(p.problems) == before {
		p.failf(n, "%s needs to know which nodes, like {zone: a}, {nodes: 5} or all", what)
	}
	if s.Nodes == 0 {
		s.Nodes = All
	}
}

func (p *parser) churn(n *yaml.Node) Action {
	r := &p.reader
	before := len(p.problems)
	churn := Churn{Selector: Selector{Nodes: 1}, Downtime: defaultDowntime}
	given := p.mapping(n, "churn", append(p.places(&churn.Selector),
		value(r, "rate", &churn.Rate, parseFrequency),
		value(r, "for", &churn.For, parseDuration),
		value(r, "downtime", &churn.Downtime, parseDuration),
		value(r, "reboot", &churn.Reboot, parseBool),
		p.imageList("pull", &churn.Images),
	)...)
	p.require(n, "churn", before, given, "rate", "for")
	return churn
}
