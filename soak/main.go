// Soak keeps three nodes under load through Redis restarts, failovers, reloads
// and key changes, and checks the guarantees from the clients' side. It exits
// with 1 if any was broken. Run it with `make soak`.
package main

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

// The busy tenants take leases, and the quiet ones do not.
var tenants = []tenant{{"busy-1", "busy", 500}, {"busy-2", "busy", 500}, {"quiet-1", "quiet", 30}, {"quiet-2", "quiet", 30}}

type soak struct {
	t      testbed.TB
	binary string
	group  *testbed.Sentinel
	nodes  []*testbed.Caddy
	ledger *ledger

	faults, reloads int
	// order is that of the current round of faults.
	order []int
}

func main() {
	binary := flag.String("caddy", "bin/caddy", "the binary to test")
	duration := flag.Duration("duration", 10*time.Minute, "how long to keep up the load")
	seed := flag.Uint64("seed", rand.Uint64(), "fixes the order of the faults and changes, but not their timing")
	flag.Parse()

	fmt.Printf("Soak of %v with -seed %d\n", *duration, *seed)
	err := testbed.Run(func(t testbed.TB) {
		s := &soak{t: t, binary: *binary, group: testbed.StartSentinel(t), ledger: newLedger()}
		s.run(*duration, *seed)
	})
	if err != nil {
		fmt.Fprintf(os.Stderr, "FAILED\n%v\n", err)
		os.Exit(1)
	}
	fmt.Println("Passed")
}

func (s *soak) run(duration time.Duration, seed uint64) {
	s.nodes = []*testbed.Caddy{s.startNode(), s.startNode(), s.startNode()}
	var clients sync.WaitGroup
	defer clients.Wait()
	load, stopLoad := context.WithCancel(context.Background())
	defer stopLoad()
	for _, t := range tenants {
		key := s.nodes[0].CreateKey(testbed.KeySpec{Tenant: t.name, Tier: t.tier})
		for node := range s.nodes {
			clients.Go(func() { s.spend(load, t, key.Secret, node) })
		}
	}
	clients.Go(func() { s.watchFailovers(load) })
	var keys []*issued
	clients.Go(func() { keys = s.changeKeys(load, rand.New(rand.NewPCG(seed, 1))) })

	random, began := rand.New(rand.NewPCG(seed, 2)), time.Now()
	s.disturb(began.Add(duration/5), random)
	early := s.vitals() // by now pools and buffers have their size
	s.disturb(began.Add(duration), random)
	late := s.vitals()
	stopLoad()
	clients.Wait()
	s.audit(keys)

	fmt.Printf("Redis %s: %d faults, %d failovers, %d reloads\n", s.group.Master().Info("redis_version"), s.faults, len(s.ledger.failovers), s.reloads)
	if err := s.ledger.report(os.Stdout, early, late); err != nil {
		s.t.Errorf("%v", err)
	}
}

func (s *soak) startNode() *testbed.Caddy { return testbed.StartCaddy(s.t, s.binary, s.caddyfile()) }

// caddyfile differs after each reload, in a tier that nobody has.
func (s *soak) caddyfile() string {
	tiers := map[string]int{"unused": s.reloads}
	for _, t := range tenants {
		tiers[t.tier] = t.limit
	}
	var app strings.Builder
	for name, limit := range tiers {
		fmt.Fprintf(&app, "tier %s {\nlimit %d %v\n}\n", name, limit, window)
	}
	return fmt.Sprintf("{\ndefault_bind 127.0.0.1\nkeygate {\nredis %s {\nmode sentinel\n}\n%s}\n}\n:{$PORT} {\nkeygate\nrespond ok\n}\n", s.group.URL(), &app)
}

func (s *soak) vitals() (all []vitals) {
	for _, node := range s.nodes {
		read := func(profile, label string) (n int) {
			_, after, _ := strings.Cut(node.Admin(http.MethodGet, "/debug/pprof/"+profile, "").Body, label)
			if _, err := fmt.Sscan(after, &n); err != nil {
				s.t.Fatalf("reading the profile %s: %v", profile, err)
			}
			return n
		}
		all = append(all, vitals{read("heap?debug=1&gc=1", "# HeapAlloc = "), read("goroutine?debug=1", "profile: total ")})
	}
	return all
}
