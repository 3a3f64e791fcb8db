package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/spf13/pflag"

	"github.com/kuik-mesh/kuik-mesh/node"
)

// applyEnvironment gives each flag that was not set the value of its KUIK_ variable.
func applyEnvironment(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		name := "KUIK_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		value := strings.TrimSpace(os.Getenv(name))
		if value == "" || flag.Changed || flag.Name == "help" {
			return
		}
		if cause := flags.Set(flag.Name, value); cause != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", name, cause))
		}
	})
	return err
}

// listValue is a repeatable flag. One value may hold several, separated by commas or newlines.
type listValue struct {
	list *[]string
	// pairs keeps KEY=A,B as one item instead of splitting it at the comma.
	pairs bool
}

func (v listValue) String() string { return strings.Join(*v.list, ",") }
func (v listValue) Type() string   { return "list" }

func (v listValue) Set(text string) error {
	first := len(*v.list)
	for _, item := range strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == '\n' }) {
		item = strings.TrimSpace(item)
		switch {
		case item == "":
		case v.pairs && len(*v.list) > first && !strings.Contains(item, "="):
			(*v.list)[len(*v.list)-1] += "," + item
		default:
			*v.list = append(*v.list, item)
		}
	}
	return nil
}

// choiceValue is a flag with a few possible values.
type choiceValue struct {
	value   *string
	choices []string
}

func (v choiceValue) String() string { return *v.value }
func (v choiceValue) Type() string   { return strings.Join(v.choices, "|") }

func (v choiceValue) Set(text string) error {
	text = strings.ToLower(strings.TrimSpace(text))
	if !slices.Contains(v.choices, text) {
		return fmt.Errorf("give one of %s", strings.Join(v.choices, ", "))
	}
	*v.value = text
	return nil
}

// durationValue is a duration flag that also accepts days, as in 30d.
type durationValue struct{ value *time.Duration }

func (v durationValue) String() string {
	if *v.value > 0 && *v.value%(24*time.Hour) == 0 {
		return fmt.Sprintf("%dd", *v.value/(24*time.Hour))
	}
	return v.value.String()
}

func (v durationValue) Type() string { return "duration" }

func (v durationValue) Set(text string) (err error) {
	*v.value, err = parseDuration(text)
	return err
}

func parseDuration(text string) (time.Duration, error) {
	const longest = 100 * 365 * 24 * time.Hour
	invalid := errors.New("give a duration with a unit, such as 90s, 2m, 12h or 30d, up to 100 years")
	text = withoutSpaces(text)
	var days time.Duration
	if count, rest, found := strings.Cut(text, "d"); found {
		hours, err := time.ParseDuration(count + "h")
		if err != nil || hours < 0 || hours > longest/24 || strings.ContainsFunc(count, unicode.IsLetter) {
			return 0, invalid
		}
		days = 24 * hours
		text = rest
		if rest == "" {
			return days, nil
		}
	}
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 || d > longest-days {
		return 0, invalid
	}
	return days + d, nil
}

func withoutSpaces(text string) string { return strings.Join(strings.Fields(text), "") }

// optionalSizeValue is a size that stays nil unless it is given.
type optionalSizeValue struct{ value **node.Size }

func (v optionalSizeValue) Type() string { return "size" }

func (v optionalSizeValue) String() string {
	if *v.value == nil {
		return ""
	}
	return sizeValue{*v.value}.String()
}

func (v optionalSizeValue) Set(text string) error {
	*v.value = &node.Size{}
	return sizeValue{*v.value}.Set(text)
}

// sizeValue is a flag that takes a number of bytes or a percentage of the disk.
type sizeValue struct{ value *node.Size }

func (v sizeValue) Type() string { return "size" }

func (v sizeValue) String() string {
	if v.value.Percent > 0 {
		return fmt.Sprintf("%g%%", v.value.Percent)
	}
	return withoutSpaces(bytesText(v.value.Bytes))
}

func (v sizeValue) Set(text string) (err error) {
	if number, isShare := strings.CutSuffix(withoutSpaces(text), "%"); isShare {
		percent, err := strconv.ParseFloat(number, 64)
		if err != nil || !(percent >= 0 && percent <= 100) {
			return errors.New("give a share from 0% to 100%")
		}
		*v.value = node.Size{Percent: percent}
		return nil
	}
	*v.value = node.Size{}
	v.value.Bytes, err = parseBytes(text)
	if err != nil {
		return fmt.Errorf("%w, or a share of the disk such as 10%%", err)
	}
	return nil
}

// rateValue is a flag that takes bytes per second.
type rateValue struct{ value *int64 }

func (v rateValue) String() string { return withoutSpaces(bytesText(*v.value)) }
func (v rateValue) Type() string   { return "size" }

func (v rateValue) Set(text string) (err error) {
	*v.value, err = parseBytes(strings.TrimSuffix(strings.TrimSpace(text), "/s"))
	return err
}

// backgroundRateValue is a rateValue that also takes auto.
type backgroundRateValue struct{ cfg *node.Config }

const autoRate = "auto"

func (v backgroundRateValue) Type() string { return "size" }

func (v backgroundRateValue) String() string {
	if v.cfg.BackgroundFollowsLink {
		return autoRate
	}
	return rateValue{&v.cfg.BackgroundRate}.String()
}

func (v backgroundRateValue) Set(text string) error {
	v.cfg.BackgroundFollowsLink = strings.TrimSpace(text) == autoRate
	if v.cfg.BackgroundFollowsLink {
		v.cfg.BackgroundRate = node.DefaultConfig().BackgroundRate
		return nil
	}
	return rateValue{&v.cfg.BackgroundRate}.Set(text)
}

func parseBytes(text string) (int64, error) {
	// humanize would read the decimal comma of 1,5GB as a thousands separator.
	text = withoutSpaces(text)
	n, err := humanize.ParseBytes(text)
	if err != nil || n > math.MaxInt64/2 || !regexp.MustCompile(`^[0-9]+(\.[0-9]+)?[A-Za-z]*$`).MatchString(text) {
		return 0, errors.New("give a size such as 32MiB, 50Gi or 20GB")
	}
	return int64(n), nil
}
