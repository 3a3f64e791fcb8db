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
func (p *parser) events(r *reader, n *yaml.Node) {
	joins := map[*yaml.Node]Join{}
	list("events", maxEvents, func(n *yaml.Node) {
		for _, e := range p.entries(n, "an event", 0) {
			if e.key.Value == "join" {
				joins[e.value] = Join{p.pool(e.value, "join", "zone")}
			}
		}
	}).read(r, n)
	list("events", maxEvents, func(n *yaml.Node) { p.event(n, joins) }).read(r, n)
}

func (p *parser) event(n *yaml.Node, joins map[*yaml.Node]Join) {
	before := len(p.problems)
	var event Event
	var push Push
	var state UpstreamState
	pull := Pull{Selector: Selector{Nodes: All}}
	action := func(key string, read func(n *yaml.Node) Action) field {
		return field{key, func(_ *reader, n *yaml.Node) { event.Action = read(n) }}
	}
	given := p.mapping(n, "an event", append([]field{
		value("at", &event.At, parseDuration),
		p.imageList("pull", &pull.Images),
		p.imageList("push", &push.Images),
		value("upstream", &state, func(text string) (UpstreamState, error) {
			state, err := oneOf("state", []string{string(Up), string(Down), string(Silent)})(strings.ToLower(text))
			return UpstreamState(state), err
		}),
		action("kill", func(n *yaml.Node) Action {
			var kill Kill
			p.selection(n, "kill", &kill.Selector, value("process", &kill.Process, parseBool))
			return kill
		}),
		action("revive", func(n *yaml.Node) Action {
			var revive Revive
			p.selection(n, "revive", &revive.Selector, value("wiped", &revive.Wiped, parseBool))
			return revive
		}),
		action("join", func(n *yaml.Node) Action { return joins[n] }),
		action("partition", func(n *yaml.Node) Action {
			var partition Partition
			p.selection(n, "partition", &partition.Selector, value("offline", &partition.Offline, parseBool))
			return partition
		}),
		action("heal", func(n *yaml.Node) Action {
			if yes, _ := parseBool(n.Value); !yes && n.Value != "all" {
				p.failf(n, "heal ends every partition; write heal: all")
			}
			return Heal{}
		}),
		action("churn", p.churn),
		value("over", &pull.Over, parseDuration),
		value("batch", &pull.Batch, parseCount),
		value("again", &pull.Again, parseBool),
		value("nodes", &pull.Nodes, parseCountOrAll),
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
	names := list(key, maxImages, func(n *yaml.Node) {
		var indexes []int
		value(key, &indexes, p.imagesNamed).read(&p.reader, n)
		p.visits += len(indexes)
		*into = append(*into, indexes...)
	})
	return field{key, func(r *reader, n *yaml.Node) {
		before := len(p.problems)
		names.read(r, n)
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
	return []field{
		value("zone", &s.Zone, oneOf("zone", p.zones)),
		value("pool", &s.Pool, oneOf("pool", p.pools)),
		value("node", &s.Node, p.node),
	}
}

// selection reads a selector. "all" or a number is short for {nodes: ...}.
func (p *parser) selection(n *yaml.Node, what string, s *Selector, option field) {
	before := len(p.problems)
	if _, err := parseCountOrAll(n.Value); err == nil {
		value(what, &s.Nodes, parseCountOrAll).read(&p.reader, n)
		return
	}
	holders := value("holdersOf", &s.HoldersOf, func(name string) (string, error) {
		indexes, err := p.imagesNamed(name)
		if err == nil && (len(indexes) == 0 || p.Images[indexes[0]].Name != name) {
			err = fmt.Errorf("that stands for %d images; name one", len(indexes))
		}
		return name, err
	})
	p.mapping(n, what, append(p.places(s), value("nodes", &s.Nodes, parseCountOrAll), holders, option)...)
	if *s == (Selector{}) && len(p.problems) == before {
		p.failf(n, "%s needs to know which nodes, like {zone: a}, {nodes: 5} or all", what)
	}
	if s.Nodes == 0 {
		s.Nodes = All
	}
}

func (p *parser) churn(n *yaml.Node) Action {
	before := len(p.problems)
	churn := Churn{Selector: Selector{Nodes: 1}, Downtime: defaultDowntime}
	given := p.mapping(n, "churn", append(p.places(&churn.Selector),
		value("rate", &churn.Rate, parseFrequency),
		value("for", &churn.For, parseDuration),
		value("downtime", &churn.Downtime, parseDuration),
		value("reboot", &churn.Reboot, parseBool),
		p.imageList("pull", &churn.Images),
	)...)
	p.require(n, "churn", before, given, "rate", "for")
	return churn
}
