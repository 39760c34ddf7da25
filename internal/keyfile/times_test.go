package keyfile

import (
	"testing"
	"time"

	"github.com/caddy-keygate/keygate/internal/registry"
)

func TestSpellingsOfATime(t *testing.T) {
	day := time.Date(2030, 1, 31, 0, 0, 0, 0, time.UTC)
	for want, cells := range map[time.Time][]string{
		{}: {"never", "0", "0000-00-00 00:00:00", "0001-01-01T00:00:00Z"},
		day: {
			"2030-01-31", "2030/1/31", "20300131", "31.01.2030", "31/01/2030", "1/31/2030", "31-Jan-2030", "January 31, 2030",
			"1896048000", "1896048000000", "1/31/2030 12:00 AM",
		},
		day.Add(13*time.Hour + 30*time.Minute): {
			"2030-01-31T13:30:00Z", "2030-01-31t13:30:00.000z", "2030-01-31 13:30", "2030-01-31 15:30:00+02", "2030-01-31T08:30:00-0500",
			"2030-01-31 13:30:00 UTC", "2030-01-31 13:30:00 +0000 UTC", "1/31/2030 1:30:00\u202fPM", "Thu, 31 Jan 2030 13:30:00 GMT",
		},
	} {
		for _, cell := range cells {
			if got, err := parseTime(cell); err != nil || got != registry.TimeOf(want) {
				t.Errorf("%q gave %v, %v; want %v", cell, got.OrNull(), err, want)
			}
		}
	}
}

func TestAnAmbiguousTimeIsNotGuessed(t *testing.T) {
	for _, cell := range []string{"01/02/2030", "1/31/30", "47514", "47514.5", "2030", "203001311200", "2030-02-30", "2030-01-31 12:00 CST", "2030-01-31 25:00", "soon"} {
		if got, err := parseTime(cell); err == nil {
			t.Errorf("%q gave %v", cell, got.OrNull())
		}
	}
}

func TestAStandInForNoTimeIsNotTakenForOne(t *testing.T) {
	for _, cell := range []string{"1970-01-01T00:00:00Z", "1970-01-01 01:00:00", "1900-01-01", "30.12.1899", "1753-01-01 00:00:00.000", "0001-01-01T00:00:00-05:00"} {
		if got, err := parseTime(cell); err == nil {
			t.Errorf("%q gave %v", cell, got.OrNull())
		}
	}
}
