package endpoint

import (
	"errors"
	"math"
	"net/http"
	"strconv"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

// maxRanges bounds the parts of a response, each of which may need a request to another peer or upstream.
const maxRanges = 256

// byteRange is one range of a Range header, before the blob's size is known.
type byteRange struct {
	first, last int64 // inclusive
	suffix      bool  // if set, last is a number of bytes at the end of the blob
}

// parseRange parses a Range header. It returns nil where HTTP lets a server send the complete content instead: for
// another unit, and for more than maxRanges.
func parseRange(header string) ([]byteRange, error) {
	if header == "" {
		return nil, nil
	}
	malformed := oci.Errorf(http.StatusRequestedRangeNotSatisfiable, "RANGE_INVALID",
		"range %.100q is not valid: want bytes=FIRST-LAST, bytes=FIRST- or bytes=-COUNT", header)
	unit, list, found := strings.Cut(header, "=")
	if !found {
		return nil, malformed
	}
	if !strings.EqualFold(strings.TrimSpace(unit), "bytes") {
		return nil, nil
	}
	if strings.Count(list, ",") >= maxRanges {
		return nil, nil
	}
	var ranges []byteRange
	for text := range strings.SplitSeq(list, ",") {
		one, valid := parseOneRange(strings.TrimSpace(text))
		if !valid {
			return nil, malformed
		}
		ranges = append(ranges, one)
	}
	return ranges, nil
}

func parseOneRange(text string) (byteRange, bool) {
	from, to, dashed := strings.Cut(text, "-")
	first, hasFirst := parsePosition(from)
	last, hasLast := parsePosition(to)
	switch {
	case from == "":
		return byteRange{last: last, suffix: true}, hasLast
	case to == "":
		return byteRange{first: first, last: math.MaxInt64}, dashed && hasFirst
	default:
		return byteRange{first: first, last: last}, hasFirst && hasLast && first <= last
	}
}

// parsePosition returns the largest int64 on overflow, because a position past the end of any blob is still valid
// syntax.
func parsePosition(digits string) (int64, bool) {
	n, err := strconv.ParseUint(digits, 10, 63)
	return int64(n), err == nil || (errors.Is(err, strconv.ErrRange) && strings.Trim(digits, "0123456789") == "")
}

// within returns the range's position in a blob of this size, and reports whether it covers any byte of it.
func (s byteRange) within(size int64) (offset, length int64, ok bool) {
	if s.suffix {
		length = min(s.last, size)
		return size - length, length, length > 0
	}
	return s.first, min(s.last, size-1) - s.first + 1, s.first < size
}
