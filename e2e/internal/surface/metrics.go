package surface

import (
	"fmt"
	"slices"
	"strings"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// AddMetrics records the type and the label names of each kuik_ metric in a scrape, and the values of its labels,
// since alerts select by them. The values of variableLabels depend on the run, and are left out.
func (s Surface) AddMetrics(scrape string, variableLabels ...string) error {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(scrape))
	if err != nil {
		return err
	}
	for name, family := range families {
		if !strings.HasPrefix(name, "kuik_") {
			continue // libraries name the others
		}
		s["metric "+name+", type"] = family.GetType().String()
		for _, series := range family.GetMetric() {
			var labels []string
			for _, label := range series.GetLabel() {
				labels = append(labels, label.GetName())
				if !slices.Contains(variableLabels, label.GetName()) {
					s[fmt.Sprintf("metric %s{%s=%q}", name, label.GetName(), label.GetValue())] = ""
				}
			}
			// A new label splits a series, which changes the result of every query that does not aggregate.
			slices.Sort(labels)
			s["metric "+name+", labels"] = strings.Join(labels, ",")
		}
	}
	return nil
}
