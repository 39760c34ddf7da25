package memory

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/caddy-keygate/keygate/internal/store"
	"github.com/caddy-keygate/keygate/internal/window"
)

func TestAFloodsCountersAreDroppedOnceTheyExpire(t *testing.T) {
	now := time.UnixMilli(1_800_000_000_000)
	c := New(func() time.Time { return now })
	take := func(name string) {
		c.Do(&store.Op{Units: 1, Counters: []store.Counter{{Name: name, Limit: 1, Window: window.Minute}}, Readings: make([]store.Reading, 1)})
	}
	for i := range 1000 {
		take(strconv.Itoa(i))
	}
	now = now.Add(time.Minute)
	take("later")
	if c.Sweep(); len(c.Export(true)) != 1 {
		t.Fatalf("%d counters are kept", len(c.Export(true)))
	}
	for i := range 10_000 {
		now = now.Add(time.Second)
		take(strconv.Itoa(i))
	}
	if kept := len(c.Export(true)); kept > 120 {
		t.Fatalf("with 60 in use and no Sweep, %d counters are kept", kept)
	}
}

func TestAPlaceFollowsACounterThatWasDroppedAndMadeAgain(t *testing.T) {
	now := time.UnixMilli(1_800_000_000_000)
	c := New(func() time.Time { return now })
	place := c.Place("")
	taken := func(do func(*store.Op)) bool {
		op := store.Op{Units: 1, Counters: []store.Counter{{Name: "a", Limit: 2, Window: window.Minute}}, Readings: make([]store.Reading, 1)}
		do(&op)
		return op.Taken
	}
	for minute := range 3 {
		if got := []bool{taken(c.Do), taken(place.Do), taken(place.Do), taken(c.Do)}; !slices.Equal(got, []bool{true, true, false, false}) {
			t.Fatalf("in minute %d a limit of 2 gave %v", minute, got)
		}
		now = now.Add(time.Minute)
		c.Sweep()
	}
}

func TestAQuotaIsExportedAfterEachChange(t *testing.T) {
	c := New(time.Now)
	c.Export(false)
	for used := int64(1); used <= 3; used++ {
		c.Do(&store.Op{Units: 1, Counters: []store.Counter{{Name: "a", Limit: 9, Window: window.Of(time.Hour)}}, Readings: make([]store.Reading, 1)})
		if first, second := c.Export(false), c.Export(false); first["a"].Used != used || len(second) > 0 {
			t.Fatalf("after %d charges: %v, and then %v", used, first, second)
		}
	}
}

func TestAQuotaThatANewBillingDayShortensIsExported(t *testing.T) {
	c := New(func() time.Time { return time.Date(2030, time.January, 2, 0, 0, 0, 0, time.UTC) })
	take := func(units int64, w window.Window) Saved {
		c.Export(false)
		c.Do(&store.Op{Units: units, Counters: []store.Counter{{Name: "a", Limit: 9, Window: w}}, Readings: make([]store.Reading, 1)})
		return c.Export(false)["a"]
	}
	take(3, window.Month)
	if saved := take(0, window.Month.Billed(5)); saved.Used != 3 || time.UnixMilli(saved.At).UTC().Day() != 5 {
		t.Fatalf("saved %+v", saved)
	}
}
