package scenario

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	maxSize = 1 << 50
	maxRate = 1e15
	number  = `([0-9]+(?:\.[0-9]+)?|\.[0-9]+)`
)

var (
	quantityPattern  = regexp.MustCompile(`^` + number + `\s*([\pL/%][\pL/ ]*)?$`)
	durationPattern  = regexp.MustCompile(`^` + number + `\s*(\pL+)\s*`)
	thousandsPattern = regexp.MustCompile(`^[1-9][0-9]{0,2}([,_ ][0-9]{3})+$`)
	unitPattern      = regexp.MustCompile(`^(?i:([kmgtp]i?)?)(.*)$`)

	timeUnits = map[string]time.Duration{
		"us": time.Microsecond, "µs": time.Microsecond, "μs": time.Microsecond, "ms": time.Millisecond,
		"s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
		"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
		"h": time.Hour, "hr": time.Hour, "hrs": time.Hour, "hour": time.Hour, "hours": time.Hour,
		"d": 24 * time.Hour, "day": 24 * time.Hour, "days": 24 * time.Hour,
	}
)

// quantity is a number and its unit, such as 10, "G" and "bit".
type quantity struct {
	digits, prefix, base string
	// value is scaled by the prefix.
	value float64
}

func parseQuantity(text, example string) (quantity, error) {
	parts := quantityPattern.FindStringSubmatch(text)
	switch {
	case strings.Contains(text, ","):
		return quantity{}, errors.New("a comma could mark decimals or thousands; write decimals with a point, and thousands with nothing")
	case parts == nil:
		return quantity{}, fmt.Errorf("give a number and a unit, such as %s", example)
	case parts[2] == "":
		return quantity{}, fmt.Errorf("it has no unit; write it like %s", example)
	}
	unit := unitPattern.FindStringSubmatch(strings.ReplaceAll(parts[2], " ", ""))
	q := quantity{digits: parts[1], prefix: unit[1], base: unit[2]}
	q.value, _ = strconv.ParseFloat(q.digits, 64) // too large a number is infinite, which callers refuse
	if q.prefix != "" {
		step := 1000.0
		if len(q.prefix) == 2 {
			step = 1024
		}
		q.value *= math.Pow(step, float64(1+strings.Index("kmgtp", strings.ToLower(q.prefix[:1]))))
	}
	return q, nil
}

// spelled formats the quantity for a hint, with its prefix in the usual case and the given base unit.
func (q quantity) spelled(base string) string {
	return q.digits + strings.Replace(strings.ToUpper(q.prefix), "I", "i", 1) + base
}

func (q quantity) unknownUnit(units ...string) error {
	return fmt.Errorf("unknown unit %q; %s", q.prefix+q.base, suggest(q.prefix+q.base, units))
}

func parseSize(text string) (int64, error) {
	q, err := parseQuantity(text, "600MB or 100GiB")
	if err != nil {
		return 0, err
	}
	switch base := strings.ToLower(q.base); {
	case q.base == "b" && q.prefix != strings.ToLower(q.prefix):
		return 0, fmt.Errorf("a small b could mean bits; write %s for bytes", q.spelled("B"))
	case q.base == "" && q.prefix == "m":
		return 0, fmt.Errorf("m means a thousandth to Kubernetes; write %s or %s", q.spelled("B"), q.spelled("iB"))
	case !slices.Contains([]string{"", "b", "byte", "bytes"}, base):
		return 0, q.unknownUnit("kB", "MB", "GB", "TB", "KiB", "MiB", "GiB", "TiB")
	case q.value < 1 || q.value > maxSize:
		return 0, errors.New("give a size from 1B to 1PiB")
	}
	return int64(math.Round(q.value)), nil
}

// ParseRate reads a rate such as 10Gbit or 300MB/s.
func ParseRate(text string) (Rate, error) {
	q, err := parseQuantity(text, "10Gbit or 300MB/s")
	if err != nil {
		return 0, err
	}
	base := strings.ToLower(q.base)
	capitalPrefix := q.prefix == "" || q.prefix != strings.ToLower(q.prefix)
	switch {
	case slices.Contains([]string{"bit", "bits", "bit/s", "bits/s", "bit/sec", "bits/sec", "bitps", "be"}, base),
		q.base == "bps", capitalPrefix && slices.Contains([]string{"b", "b/s", "b/sec"}, q.base):
		q.value /= 8
	case slices.Contains([]string{"B/s", "B/sec", "Bps"}, q.base), base == "byte/s", base == "bytes/s":
	case slices.Contains([]string{"", "b", "b/s", "b/sec", "bps", "/s"}, base):
		return 0, fmt.Errorf("that could be bits or bytes a second; write %s or %s", q.spelled("bit"), q.spelled("B/s"))
	default:
		return 0, q.unknownUnit("Mbit", "Gbit", "Mbps", "Gbps", "MB/s", "GB/s", "MiB/s")
	}
	if q.value < 1000 || q.value > maxRate {
		return 0, errors.New("give a rate from 1kB/s to 1PB/s")
	}
	return Rate(q.value), nil
}

func parseDuration(text string) (time.Duration, error) {
	if text == "0" {
		return 0, nil
	}
	var total float64
	for rest := text; ; {
		parts := durationPattern.FindStringSubmatch(rest)
		if parts == nil {
			return 0, errors.New("give a time with a unit, such as 90s, 5m or 1h30m")
		}
		unit, known := timeUnits[strings.ToLower(parts[2])]
		if parts[2] == "M" {
			return 0, fmt.Errorf("a capital M could mean minutes or months; write %sm for minutes", parts[1])
		}
		if !known {
			return 0, fmt.Errorf("unknown unit %q; %s", parts[2],
				suggestAmong(parts[2], slices.Sorted(maps.Keys(timeUnits)), "use ms, s, m, h or d"))
		}
		value, _ := strconv.ParseFloat(parts[1], 64) // too large a number is infinite
		total += value * float64(unit)
		if total > float64(maxTime) {
			return 0, errors.New("the limit is 30 days")
		}
		rest = rest[len(parts[0]):]
		if rest == "" {
			return time.Duration(math.Round(total)), nil
		}
	}
}

// parseFrequency reads 100/6h, 10/h and 5% per hour.
func parseFrequency(text string) (f Frequency, err error) {
	count, per, found := strings.Cut(strings.Replace(text, " per ", "/", 1), "/")
	count, f.Percent = strings.CutSuffix(strings.TrimSpace(count), "%")
	f.Count, err = strconv.ParseFloat(strings.TrimSpace(count), 64)
	if err != nil || !found || !(f.Count > 0 && f.Count < 1e9) {
		return Frequency{}, errors.New("give a number in a time, such as 10/h or 100/6h")
	}
	per = strings.TrimSpace(per)
	if !strings.ContainsAny(per, "0123456789") {
		per = "1" + per
	}
	f.Per, err = parseDuration(per)
	if err == nil && f.Per == 0 {
		err = errors.New("its time cannot be zero")
	}
	return f, err
}

func parsePercent(text string) (float64, error) {
	digits, isPercent := strings.CutSuffix(text, "%")
	percent, err := strconv.ParseFloat(strings.TrimSpace(digits), 64)
	if err != nil || !isPercent || !(percent >= 1 && percent <= 100) {
		return 0, errors.New("give a share from 1% to 100%")
	}
	return percent / 100, nil
}

func parseCount(text string) (int, error) {
	if thousandsPattern.MatchString(text) {
		text = strings.NewReplacer(",", "", "_", "", " ", "").Replace(text)
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if errors.Is(err, strconv.ErrRange) && n > 0 || n >= All {
		return 0, errors.New("that is far past the simulator's limits")
	}
	if err != nil || n < 1 {
		return 0, errors.New("give a whole number from 1")
	}
	return int(n), nil
}

func parseCountOrAll(text string) (int, error) {
	if strings.EqualFold(text, "all") {
		return All, nil
	}
	n, err := parseCount(text)
	if err != nil {
		return 0, fmt.Errorf("%w, or all", err)
	}
	return n, nil
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, errors.New("give true or false")
}
