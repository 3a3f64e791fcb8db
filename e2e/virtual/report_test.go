//go:build e2e && !race

package virtual

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// methodsShown is how many of an event's most frequent calls are listed.
const methodsShown = 7

// table has a row for each result. A cost is given for the busiest peer and, in brackets, as the mean.
func table(results []result) string {
	var text strings.Builder
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprint(columns, "event\tpeers\tlasted\tpulls\tfailed\tslowest\treplicas\tupstream copies\tupstream requests")
	for kind := range measures {
		fmt.Fprintf(columns, "\t%s", kind)
	}
	for _, r := range results {
		fmt.Fprintf(columns, "\n%s\t%d\t%s\t%d\t%d\t%s\t%d\t%s\t%d", r.event, r.size, r.duration.Round(time.Second),
			r.pulls.count, len(r.pulls.failures), r.pulls.slowest.Round(time.Millisecond), r.replicas, r.upstreamCopies(), r.upstreamRequests)
		for kind := range measures {
			fmt.Fprintf(columns, "\t%s (%s)", kind.format(r.busiest[kind]), kind.format(r.mean[kind]))
		}
	}
	_ = columns.Flush() // a strings.Builder does not fail
	return text.String()
}

func (r result) upstreamCopies() string {
	if r.pushedBytes == 0 {
		return fmt.Sprintf("%d bytes", r.upstreamBytes)
	}
	return fmt.Sprintf("%.2f", float64(r.upstreamBytes)/float64(r.pushedBytes))
}

func (m measure) format(value int64) string {
	if m >= callBytes {
		return fmt.Sprintf("%dk", (value+500)/1000)
	}
	return fmt.Sprint(value)
}

// frequentCalls lists the methods that one peer served most often, each with that count and, in brackets, the mean.
func (r result) frequentCalls() string {
	methods := slices.SortedFunc(maps.Keys(r.busiestByMethod), func(a, b string) int {
		return cmp.Or(r.busiestByMethod[b]-r.busiestByMethod[a], strings.Compare(a, b))
	})
	var parts []string
	for _, method := range methods[:min(len(methods), methodsShown)] {
		if busiest := r.busiestByMethod[method]; busiest > 0 {
			parts = append(parts, fmt.Sprintf("%s %d (%.1f)", method, busiest, float64(r.totalByMethod[method])/float64(r.size)))
		}
	}
	return strings.Join(parts, ", ")
}
