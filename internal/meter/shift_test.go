package meter

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-keygate/keygate/internal/store"
	"github.com/caddy-keygate/keygate/internal/store/redis"
	"github.com/caddy-keygate/keygate/internal/testbed"
	"github.com/caddy-keygate/keygate/internal/window"
)

// A migration shifts a window's end, which Redis's short cut does not read.
func TestRemainingIsExactAfterAWindowsEndHasShifted(t *testing.T) {
	server := testbed.StartRedis(t)
	counters, err := redis.Open(redis.Config{URL: server.URL()})
	if err != nil {
		t.Fatal(err)
	}
	defer counters.Close()
	m := New(counters, Options{Timeout: func() time.Duration { return time.Minute }})
	defer m.Close()
	a := m.Open("t", []store.Counter{{Name: "t", Limit: store.MaxCount, Window: window.Of(time.Hour)}})
	end := time.UnixMilli(charge(t, a).Limits[0].ResetAt)

	var charged atomic.Int64
	charged.Add(1)
	for range 200 {
		end = end.Add(-2 * time.Millisecond)
		server.Client().PExpireAt(t.Context(), "t", end)
		a.group.mu.Lock()
		a.group.endLeases()
		a.group.mu.Unlock()
		var clients sync.WaitGroup
		for range 8 {
			clients.Go(func() { charged.Add(int64(admitted(t, a, 5))) })
		}
		clients.Wait()
		if used := store.MaxCount - charge(t, a).Limits[0].Remaining; used != charged.Add(1) {
			t.Fatalf("%d were charged, and Remaining shows %d", charged.Load(), used)
		}
	}
}
