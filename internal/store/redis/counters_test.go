package redis

import (
	"testing"
	"time"

	"github.com/caddy-keygate/keygate/internal/store"
	"github.com/caddy-keygate/keygate/internal/testbed"
	"github.com/caddy-keygate/keygate/internal/window"
)

// MIGRATE sends a key's TTL as a duration, so its end shifts by the time in transit.
func TestUnitsGoBackToAWindowThatAMigrationShifted(t *testing.T) {
	server := testbed.StartRedis(t)
	s, err := Open(Config{URL: server.URL()})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	for shift, want := range map[time.Duration]int64{-7 * time.Millisecond: 3, time.Millisecond: 3, 5 * time.Second: 5, -5 * time.Second: 5} {
		counter := store.Counter{Name: shift.String(), Limit: 10, Window: window.Of(time.Hour)}
		ops := []store.Op{{Counters: []store.Counter{counter}, Units: 5, Readings: make([]store.Reading, 1)}}
		s.Apply(t.Context(), ops)
		// The window is made a minute old, since none may end more than its length from now.
		end := time.UnixMilli(ops[0].Readings[0].At).Add(-time.Minute)
		server.Client().PExpireAt(t.Context(), counter.Name, end.Add(shift-time.Millisecond))
		ops[0].Verb, ops[0].Units, ops[0].Readings[0].At = store.Adjust, -2, end.UnixMilli()
		if s.Apply(t.Context(), ops); ops[0].Err != nil || ops[0].Readings[0].Used != want {
			t.Errorf("shifted by %v, %d are used, not %d; %v", shift, ops[0].Readings[0].Used, want, ops[0].Err)
		}
	}
}
