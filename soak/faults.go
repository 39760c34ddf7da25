package main

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

// fault disturbs Redis, and leaves all its servers running.
type fault struct {
	name   string
	inject func(t testbed.TB, group *testbed.Sentinel, master *testbed.Redis)
}

var faults = []fault{
	{"restart the master", func(_ testbed.TB, _ *testbed.Sentinel, master *testbed.Redis) {
		master.Stop()
		master.StartAsMaster()
	}},
	{"restart the master just as it is given up", func(_ testbed.TB, _ *testbed.Sentinel, master *testbed.Redis) {
		master.Stop()
		time.Sleep(testbed.SentinelPatience + rand.N(testbed.SentinelPatience/4))
		master.StartAsMaster()
	}},
	{"kill the master", func(_ testbed.TB, group *testbed.Sentinel, master *testbed.Redis) {
		master.Kill()
		group.AwaitSuccessor(master)
		master.StartAsMaster()
	}},
	{"freeze the master", func(_ testbed.TB, group *testbed.Sentinel, master *testbed.Redis) {
		master.Freeze()
		group.AwaitSuccessor(master)
		master.Thaw()
	}},
	{"fail over on request", func(t testbed.TB, group *testbed.Sentinel, master *testbed.Redis) {
		testbed.Eventually(t, "a failover", func() bool {
			group.AskToReplace(master)
			return group.Master() != master
		})
	}},
	{"freeze a Sentinel and flush the scripts", func(_ testbed.TB, group *testbed.Sentinel, master *testbed.Redis) {
		group.Sentinels[0].Freeze()
		master.Client().ScriptFlush(context.Background())
		time.Sleep(window)
		group.Sentinels[0].Thaw()
	}},
}

// disturb deals out faults until the deadline, with reloads in between. Each
// fault comes once before any comes again.
func (s *soak) disturb(deadline time.Time, random *rand.Rand) {
	for {
		for range 3 {
			time.Sleep(time.Second + time.Duration(random.Int64N(int64(2*time.Second))))
			if time.Now().After(deadline) {
				return
			}
			s.reloads++
			s.nodes[random.IntN(len(s.nodes))].Reload(s.caddyfile())
		}
		if s.faults%len(faults) == 0 {
			s.order = random.Perm(len(faults))
		}
		s.inject(faults[s.order[s.faults%len(faults)]])
	}
}

func (s *soak) inject(f fault) {
	master := s.group.AwaitWhole()
	s.t.Logf("%s  %s", time.Now().Format(time.TimeOnly), f.name)
	s.faults++
	f.inject(s.t, s.group, master)
	s.group.AwaitWhole()
}

// watchFailovers notes each one as the Sentinels report it, since they also
// hold elections that no fault asked for.
func (s *soak) watchFailovers(ctx context.Context) {
	for last := s.group.Epoch(); ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		if epoch, now := s.group.Epoch(), time.Now(); epoch > last {
			last = epoch
			s.t.Logf("%s  the Sentinels have a new master", now.Format(time.TimeOnly))
			// The promotion came a moment before, and nodes take a moment to leave the old master.
			s.ledger.record(func() { s.ledger.failovers = append(s.ledger.failovers, span{now.Add(-spread), now.Add(spread)}) })
		}
	}
}
