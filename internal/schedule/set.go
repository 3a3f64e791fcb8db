package schedule

import (
	"slices"
	"sort"
)

// Range is the bytes from Start up to, but not including, End.
type Range struct{ Start, End int64 }

// Len is the number of bytes.
func (r Range) Len() int64 { return r.End - r.Start }

// Contains reports whether the byte at offset is in r.
func (r Range) Contains(offset int64) bool { return r.Start <= offset && offset < r.End }

// Aligned widens r to entire chunks of a blob of the given size.
func (r Range) Aligned(size int64) Range {
	return Range{r.Start / ChunkSize * ChunkSize, min(chunkEnd(r.End), size)}
}

func chunkEnd(offset int64) int64 { return (offset + ChunkSize - 1) / ChunkSize * ChunkSize }

// Set is a set of bytes, as sorted ranges that do not touch.
type Set []Range

// Add puts a range into the set.
func (s *Set) Add(r Range) {
	if r.Len() <= 0 {
		return
	}
	first := s.firstEndingAfter(r.Start - 1)
	last := first
	for ; last < len(*s) && (*s)[last].Start <= r.End; last++ {
		r = Range{min(r.Start, (*s)[last].Start), max(r.End, (*s)[last].End)}
	}
	*s = slices.Replace(*s, first, last, r)
}

// EndOfRun returns the first byte at or after offset that is not in the set.
func (s Set) EndOfRun(offset int64) int64 {
	at := s.firstEndingAfter(offset)
	if at < len(s) && s[at].Contains(offset) {
		return s[at].End
	}
	return offset
}

// firstGap returns the first range within r that is not in the set. It is empty if there is none.
func (s Set) firstGap(r Range) Range {
	gap := Range{min(s.EndOfRun(r.Start), r.End), r.End}
	next := s.firstEndingAfter(gap.Start)
	if gap.Len() > 0 && next < len(s) {
		gap.End = min(gap.End, s[next].Start)
	}
	return gap
}

// Len is the number of bytes.
func (s Set) Len() (total int64) {
	for _, r := range s {
		total += r.Len()
	}
	return total
}

func (s Set) firstEndingAfter(offset int64) int {
	return sort.Search(len(s), func(i int) bool { return s[i].End > offset })
}
