package redis

import (
	"fmt"
	"testing"

	"github.com/caddy-keygate/keygate/internal/store"
	"github.com/caddy-keygate/keygate/internal/testbed"
)

func startStore(t *testing.T) (*testbed.Redis, *Store) {
	server := testbed.StartRedis(t)
	s, err := Open(Config{URL: server.URL()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.Close() })
	return server, s
}

// A restarted Redis orders a hash differently, as a promoted replica does.
func TestALoadAcrossARestartIsWholeOrFails(t *testing.T) {
	server, s := startStore(t)
	records := map[string]string{}
	for i := range 10 * scanPage {
		records[fmt.Sprint("key:", i)] = "value"
	}
	if err := server.Client().HSet(t.Context(), s.recordsKey(), records).Err(); err != nil {
		t.Fatal(err)
	}

	restarted := false
	_, err := s.Load(t.Context(), func(r store.Record) error {
		if !restarted {
			restarted = true
			// Four pages fill the read-ahead, and the scan then waits for this visit.
			testbed.Eventually(t, "the scan to pause", func() bool {
				var calls int
				_, _ = fmt.Sscanf(server.Info("cmdstat_hscan"), "calls=%d", &calls)
				return calls >= 4
			})
			server.Stop()
			server.Start()
		}
		delete(records, r.Name)
		return nil
	})
	if err == nil && len(records) > 0 {
		t.Errorf("the load succeeded without %d records", len(records))
	}
}
