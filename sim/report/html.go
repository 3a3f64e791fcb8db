package report

import (
	"bytes"
	"cmp"
	"embed"
	"errors"
	"html/template"
	"math"

	"github.com/kuik-mesh/kuik-mesh/sim"
)

const maxEvents = 40

//go:embed page.html page.css spread.js
var files embed.FS

type page struct {
	Title, Setting, Summary      string
	Good                         bool
	Remarks, Upkeep              []string
	Figures                      []figure
	PullTimes, Traffic, Replicas chart
	Comparison, Rollouts, Images table
	Bars                         []bars
	Events                       []figure
	MoreEvents                   string
	Spread                       *spread
	Style                        template.CSS
	Script                       template.JS
}

type figure struct{ Label, Value string }

// bars compares the caches by one kind of traffic.
type bars struct {
	Title string
	Rows  []bar
}

type bar struct {
	figure
	Percent float64
}

// spread is what spread.js draws.
type spread struct {
	Image  string   `json:"-"`
	Stride int      `json:"-"`
	Names  []string `json:"names"`
	Zones  []string `json:"zones"`
	Frames []frame  `json:"frames"`
}

type frame struct {
	Time    string  `json:"time"`
	Percent []int8  `json:"percent"`
	Source  []int16 `json:"source"`
}

// HTML renders a page that needs no other file and no network. The result must have a trace.
func HTML(r *sim.Result) ([]byte, error) {
	style, styleErr := files.ReadFile("page.css")
	script, scriptErr := files.ReadFile("spread.js")
	layout, err := template.ParseFS(files, "page.html")
	err = errors.Join(err, styleErr, scriptErr)
	if err != nil {
		return nil, err
	}
	p50, p99 := times(r.Pulls)[0], times(r.Pulls)[1]
	p := page{
		Title: cmp.Or(r.Title, "A simulated mesh"), Setting: setting(r), Remarks: remarks(r), Upkeep: upkeep(r),
		Figures: []figure{
			{"Median pull", p50}, {"99th percentile", p99},
			{"From upstream", size(r.UpstreamBytes)}, {"Across zones", size(r.CrossZoneBytes)},
		},
		PullTimes: pullTimes(r), Traffic: traffic(r), Replicas: replicaCounts(r),
		Comparison: comparison(r), Rollouts: rollouts(r), Images: images(r), Spread: newSpread(r.Trace.Spread),
		Style: template.CSS(style), Script: template.JS(script),
	}
	p.Summary, p.Good = summary(r)
	for _, event := range r.Events[:min(len(r.Events), maxEvents)] {
		p.Events = append(p.Events, figure{sim.Span(event.AtSeconds), event.What})
	}
	if more := len(r.Events) - maxEvents; more > 0 {
		p.MoreEvents = count(more)
	}
	if len(r.Alternatives) > 0 {
		p.Bars = []bars{newBars(r, "From upstream", func(o sim.Outcome) int64 { return o.UpstreamBytes })}
		if r.Zones > 1 {
			p.Bars = append(p.Bars, newBars(r, "Across zones", func(o sim.Outcome) int64 { return o.CrossZoneBytes }))
		}
	}
	var out bytes.Buffer
	err = layout.Execute(&out, p)
	return out.Bytes(), err
}

func newBars(r *sim.Result, title string, bytesOf func(sim.Outcome) int64) bars {
	most := max(1, bytesOf(r.Outcome))
	for _, a := range r.Alternatives {
		most = max(most, bytesOf(a.Outcome))
	}
	row := func(name string, o sim.Outcome) bar {
		return bar{figure{name, size(bytesOf(o))}, math.Round(float64(bytesOf(o))/float64(most)*1e3) / 10}
	}
	b := bars{Title: title, Rows: []bar{row(meshName, r.Outcome)}}
	for _, a := range r.Alternatives {
		b.Rows = append(b.Rows, row(modelName(a), a.Outcome))
	}
	return b
}

func newSpread(from *sim.Spread) *spread {
	if from == nil {
		return nil
	}
	s := &spread{Image: from.Image, Stride: from.Stride}
	for _, n := range from.Nodes {
		s.Names = append(s.Names, n.Name)
		s.Zones = append(s.Zones, n.Zone)
	}
	for _, f := range from.Frames {
		s.Frames = append(s.Frames, frame{sim.Span((f.At - from.Frames[0].At).Seconds()), f.Percent, f.Source})
	}
	return s
}
