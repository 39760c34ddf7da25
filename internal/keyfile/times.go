package keyfile

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/caddy-keygate/keygate/internal/registry"
)

const timeFix = "write the year first, as in 2030-01-31 or 2030-01-31T12:00:00Z"

var (
	// dateAndClock splits off the time of day and its zone. Names of zones other than UTC are ambiguous.
	dateAndClock = regexp.MustCompile(`^(.+?)(?:(?:T|,? )(\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AP]M)? ?(?:Z|UTC|GMT)?([+-]\d\d(?::?\d\d)?)?(?: UTC)?)?$`)
	yearLast     = regexp.MustCompile(`^(\d\d?)([/-])(\d\d?)[/-](\d{4})$`)

	dateLayouts = []string{
		"2006-1-2", "2006/1/2", "2006.1.2", "20060102", "2.1.2006", "2-Jan-2006",
		"2 Jan 2006", "2 January 2006", "Jan 2, 2006", "January 2, 2006", "Jan 2 2006", "January 2 2006", "Mon, 2 Jan 2006",
	}
)

// parseTime reads a time, in UTC unless it names an offset. It returns 0 for "never".
func parseTime(cell string) (registry.Time, error) {
	if t, err := time.Parse(time.RFC3339, cell); err == nil {
		return realTime(t)
	}
	cell = strings.ToUpper(strings.Join(strings.Fields(cell), " "))
	if cell == "NEVER" || cell == "NONE" || cell == "INFINITY" || cell == "0" || strings.HasPrefix(cell, "0000-00-00") {
		return 0, nil
	}
	if digits := strings.TrimSuffix(cell, ".0"); isDigits(digits) && len(digits) != len("20060102") {
		n, _ := strconv.ParseInt(digits, 10, 64) // the lengths below fit
		switch len(digits) {
		case 9, 10:
			return registry.Time(n * 1000), nil
		case 13: // 12 digits would be before 2002, and are more likely a date with its hour and minute
			return registry.Time(n), nil
		}
		return 0, errors.New("this number is not Unix seconds or milliseconds, and may be a spreadsheet's count of days: " + timeFix)
	}

	errNoTime := errors.New("this is not a date, or lacks its century: " + timeFix)
	parts := dateAndClock.FindStringSubmatch(cell)
	if parts == nil {
		return 0, errNoTime
	}
	date, clock, half, offset := parts[1], parts[2], parts[3], strings.ReplaceAll(parts[4], ":", "")
	if p := yearLast.FindStringSubmatch(date); p != nil {
		day, _ := strconv.Atoi(p[1])
		month, _ := strconv.Atoi(p[3])
		if day != month && max(day, month) <= 12 {
			return 0, errors.New("the day and the month could be either way round: " + timeFix)
		}
		date = p[4] + "-" + strconv.Itoa(min(day, month)) + "-" + strconv.Itoa(max(day, month))
	}
	rest := []string{"", "15:04", "15:04:05"}[strings.Count(clock, ":")]
	if half != "" {
		rest = strings.Replace(rest, "15", "3", 1) + "PM"
	}
	rest += "-0700"[:len(offset)]
	for _, layout := range dateLayouts {
		if t, err := time.Parse(layout+"|"+rest, date+"|"+clock+half+offset); err == nil {
			return realTime(t)
		}
	}
	return 0, errNoTime
}

// realTime refuses the dates that databases and spreadsheets write for "never", which would end a key for good.
func realTime(t time.Time) (registry.Time, error) {
	if t.Year() <= 1970 && !t.IsZero() {
		return 0, errors.New("a date in 1970 or before may stand for never: leave the cell empty, or give the true date")
	}
	return registry.TimeOf(t), nil
}
