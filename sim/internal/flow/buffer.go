package flow

import "github.com/kuik-mesh/kuik-mesh/internal/schedule"

// Buffer is a blob that is arriving. Any number of flows fill ranges of it.
type Buffer struct {
	Size int64

	// have is what the flows that are no longer open have brought.
	have    schedule.Set
	fillers []*Flow
	// filledAt is when the last flow finished, in seconds.
	filledAt float64
}

// run returns the end of the bytes that are there from an offset on, and the flow that brings the next ones, if any.
func (b *Buffer) run(from, now float64) (end float64, filler *Flow) {
	end = from
	for grown := true; grown; {
		before := end
		end = max(end, float64(b.have.EndOfRun(int64(end))))
		for _, f := range b.fillers {
			if float64(f.Range.Start) <= end {
				end = max(end, f.offsetAt(now))
			}
		}
		grown = end > before
	}
	for _, f := range b.fillers {
		if float64(f.Range.Start) <= end && end < float64(f.Range.End) && (filler == nil || f.offset > filler.offset) {
			filler = f
		}
	}
	return end, filler
}
