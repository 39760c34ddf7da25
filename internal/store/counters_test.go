package store_test

import (
	"cmp"
	"context"
	"fmt"
	"math/big"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/caddy-keygate/keygate/internal/seeded"
	"github.com/caddy-keygate/keygate/internal/store"
	"github.com/caddy-keygate/keygate/internal/store/memory"
	"github.com/caddy-keygate/keygate/internal/window"
)

func take(units int64, counters ...store.Counter) store.Op {
	return store.Op{Group: "g", Counters: counters, Units: units, Readings: make([]store.Reading, len(counters))}
}

func adjust(units int64, taken store.Op) store.Op {
	return store.Op{Verb: store.Adjust, Group: taken.Group, Counters: taken.Counters, Units: units, ChargedAt: taken.Now, Readings: slices.Clone(taken.Readings)}
}

func apply(t rapid.TB, s store.Counters, op store.Op) store.Op {
	t.Helper()
	ops := []store.Op{op}
	if s.Apply(context.Background(), ops); ops[0].Err != nil {
		t.Errorf("%v", ops[0].Err)
	}
	return ops[0]
}

func takeChargesAllOrNone(t *testing.T, s store.Store) {
	tenant := store.Counter{Name: "tenant", Limit: 10, Window: window.Minute}
	keyA := store.Counter{Name: "a", Limit: 3, Window: window.Minute, Kind: store.CountDown}
	keyB := store.Counter{Name: "b", Limit: 30, Window: window.Month}
	ops := []store.Op{take(2, tenant, keyA), take(2, tenant, keyA), take(1, tenant, keyA), take(8, tenant, keyB), take(7, tenant, keyB)}
	s.Apply(t.Context(), ops)
	var got []string
	for _, op := range ops {
		must(t, op.Err)
		got = append(got, fmt.Sprint(op.Taken, op.Counters[0].Left(op.Readings[0]), op.Counters[1].Left(op.Readings[1])))
	}
	if want := []string{"true 8 1", "false 8 1", "true 7 0", "false 7 30", "true 0 23"}; !slices.Equal(got, want) {
		t.Fatalf("taken, and left on each: %q; want %q", got, want)
	}
}

func concurrentTakesAdmitTheLimit(t *testing.T, s store.Store) {
	var taken atomic.Int32
	var clients sync.WaitGroup
	for range 20 {
		clients.Go(func() {
			for range 20 {
				if apply(t, s, take(1, store.Counter{Name: "c", Limit: 100, Window: window.Minute})).Taken {
					taken.Add(1)
				}
			}
		})
	}
	if clients.Wait(); taken.Load() != 100 {
		t.Fatalf("%d were taken", taken.Load())
	}
}

func unitsGoBackToTheirWindow(t *testing.T, s store.Store) {
	for _, c := range []store.Counter{
		{Name: "fixed", Limit: 10, Window: window.Minute},
		{Name: "quota", Limit: 10, Window: window.Month},
		{Name: "bucket", Kind: store.TokenBucket, Limit: 1, Burst: 10, Window: window.Of(time.Hour)},
	} {
		refund := func(units int64, taken store.Op) (left int64) {
			op := adjust(-units, taken)
			op.Readings[0].At = c.RoomAt(taken.Readings[0], c.Size())
			return c.Left(apply(t, s, op).Readings[0])
		}
		old := apply(t, s, take(5, c))
		if left := refund(2, old); left != 7 {
			t.Errorf("%s: after a refund %d are left", c.Name, left)
		}
		reset := take(0, c)
		reset.Verb = store.Reset
		for reset = apply(t, s, reset); apply(t, s, take(0, c)).Now == reset.Now; {
			time.Sleep(time.Millisecond) // a charge is told from a reset by its time
		}
		fresh := apply(t, s, take(4, c))
		if left := refund(3, old); left != 6 {
			t.Errorf("%s: a refund from before a reset left %d", c.Name, left)
		}
		if left := refund(-3, old); left != 6 {
			t.Errorf("%s: a cost from before a reset left %d", c.Name, left)
		}
		if left := refund(1, fresh); left != 7 {
			t.Errorf("%s: a refund from after a reset left %d", c.Name, left)
		}
	}
}

func lateRefundFreesNoTokens(t *testing.T, s store.Store) {
	for undrained, want := range map[time.Duration]int64{0: 0, 2 * time.Hour: 2, 9 * time.Hour: 5} {
		c := store.Counter{Name: undrained.String(), Kind: store.TokenBucket, Limit: 1, Burst: 9, Window: window.Of(time.Hour)}
		refund := adjust(-5, apply(t, s, take(9, c)))
		refund.Readings[0].At += undrained.Milliseconds()
		if left := c.Left(apply(t, s, refund).Readings[0]); left != want {
			t.Errorf("with %v to drain, a refund of 5 left %d, not %d", undrained, left, want)
		}
	}
}

func drawCounter(t *rapid.T, name string) store.Counter {
	c := store.Counter{
		Name:   name,
		Limit:  rapid.SampledFrom([]int64{0, 1, 7, 1000, 100_000, store.MaxCount}).Draw(t, "limit"),
		Window: rapid.SampledFrom([]window.Window{window.Of(window.Shortest), window.Minute, window.Day, window.Month.Billed(31)}).Draw(t, "window"),
		Kind:   store.Kind(rapid.IntRange(0, 4).Draw(t, "kind") % 3),
		Shadow: rapid.IntRange(0, 4).Draw(t, "shadow") == 4,
	}
	if c.Kind == store.TokenBucket {
		c.Limit, c.Window = max(c.Limit, 1), window.Of(time.Duration(min(c.Window.Millis(), 7000))*time.Millisecond)
		c.Burst = rapid.SampledFrom([]int64{1, 5, 2000, store.MaxDepth / 7000}).Draw(t, "burst")
	}
	return c
}

// The memory store replays each op at the time at which the store under test ran it.
func countersAgreeWithMemory(t *testing.T, s store.Store) {
	run := 0
	seeded.Check(t, 100, func(t *rapid.T) {
		run++
		var now int64
		reference := memory.New(func() time.Time { return time.UnixMilli(now) })
		var counters []store.Counter
		for i := range rapid.IntRange(1, 3).Draw(t, "counters") {
			counters = append(counters, drawCounter(t, fmt.Sprint(run, ":", i)))
		}
		var taken []store.Op
		seen := map[string]store.Reading{} // as by a node that does not hear of resets and corrections
		for range 30 {
			op := take(rapid.SampledFrom([]int64{1, 1, 0, 3, 900, store.MaxCount}).Draw(t, "units"), counters[rapid.IntRange(0, len(counters)-1).Draw(t, "from"):]...)
			switch step := rapid.IntRange(0, 99).Draw(t, "step"); {
			case step == 77:
				time.Sleep(window.Shortest)
			case step%16 == 7:
				op.Verb = store.Reset
			case step%4 == 1 && len(taken) > 0:
				earlier := taken[0]
				op, taken = adjust(rapid.SampledFrom([]int64{-earlier.Units, -earlier.Lease, 5, store.MaxCount}).Draw(t, "change"), earlier), taken[1:]
				op.Lease = earlier.Lease
				for i, c := range op.Counters {
					if c.Kind == store.TokenBucket {
						op.Readings[i].At = c.RoomAt(earlier.Readings[i], c.Burst)
					}
				}
			case step%2 == 0:
				op.Lease = 50
			}
			for i, c := range op.Counters {
				if op.Verb == store.Take {
					op.Readings[i] = seen[c.Name]
				}
			}
			want := op
			want.Readings = slices.Clone(op.Readings)
			got := apply(t, s, op)
			now = got.Now
			want = apply(t, reference, want)
			for i := range got.Readings {
				got.Readings[i].At = cmp.Or(got.Readings[i].At, seen[got.Counters[i].Name].At)
				if got.Counters[i].Kind != store.TokenBucket {
					got.Readings[i].Held, want.Readings[i].Held = 0, 0 // see leasesShowOnAShortCounter
				}
			}
			if got.Taken != want.Taken || got.Lease != want.Lease || !slices.Equal(got.Readings, want.Readings) {
				t.Fatalf("got  %+v\nwant %+v", got, want)
			}
			if got.Taken && got.Units > 0 {
				taken = append(taken, got)
				for i, c := range got.Counters {
					seen[c.Name] = got.Readings[i]
				}
			}
		}
	})
}

func leasesShowOnAShortCounter(t *testing.T, s store.Store) {
	c := store.Counter{Name: "c", Limit: 1000, Window: window.Minute}
	asking := take(1, c)
	asking.Lease = 500
	// One batch, so that the hold cannot run out on a slow machine.
	ops := []store.Op{asking, take(990, c)}
	s.Apply(t.Context(), ops)
	if short := ops[1].Readings[0]; ops[0].Lease != 999/store.LeaseShare || ops[1].Taken || short.Held != ops[0].Lease {
		t.Fatalf("leased %d, and then read %+v", ops[0].Lease, short)
	}
	ending := adjust(-ops[0].Lease, ops[0])
	ending.Lease = ops[0].Lease
	apply(t, s, ending)
	if got := apply(t, s, take(1000, c)).Readings[0]; got.Used != 1 || got.Held != 0 {
		t.Fatalf("after the lease came back: %+v", got)
	}
}

// The model is textbook GCRA, with a theoretical arrival time in exact fractions.
func TestTokenBucketIsGCRA(t *testing.T) {
	seeded.Check(t, 300, func(t *rapid.T) {
		c := store.Counter{
			Name: "c", Kind: store.TokenBucket,
			Limit:  rapid.Int64Range(1, 5000).Draw(t, "limit"),
			Burst:  rapid.Int64Range(1, 30).Draw(t, "burst"),
			Window: window.Of(time.Duration(rapid.IntRange(100, 90_000).Draw(t, "window")) * time.Millisecond),
		}
		now := int64(1_800_000_000_000)
		counters := memory.New(func() time.Time { return time.UnixMilli(now) })
		arrival := new(big.Rat)
		conforms := func(at, units int64) (*big.Rat, bool) {
			next := slices.MaxFunc([]*big.Rat{arrival, big.NewRat(at, 1)}, (*big.Rat).Cmp)
			next = new(big.Rat).Add(next, big.NewRat(units*c.Window.Millis(), c.Limit))
			return next, new(big.Rat).Sub(next, big.NewRat(at, 1)).Cmp(big.NewRat(c.Burst*c.Window.Millis(), c.Limit)) <= 0
		}
		for range 60 {
			now += rapid.Int64Range(0, 2*c.Window.Millis()/c.Limit+1).Draw(t, "pause")
			units := rapid.Int64Range(1, c.Burst).Draw(t, "units")
			op := apply(t, counters, take(units, c))
			next, want := conforms(now, units)
			if op.Taken != want {
				t.Fatalf("taken is %v; want %v", op.Taken, want)
			}
			if want {
				arrival = next
				continue
			}
			retryAt := c.RoomAt(op.Readings[0], units)
			_, early := conforms(retryAt-1, units)
			if _, onTime := conforms(retryAt, units); early || !onTime {
				t.Fatalf("retry in %d ms: fits before %v, and then %v", retryAt-now, early, onTime)
			}
		}
	})
}
