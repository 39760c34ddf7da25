package e2e

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

// logEvents shows each event, since standard Caddy has no handler to subscribe.
const logEvents = "log events {\nlevel DEBUG\ninclude events\n}"

// emitted returns the events whose names start with prefix, each as its name and the given fields.
func emitted(nodes []*testbed.Caddy, prefix string, fields ...string) (events []string) {
	for _, node := range nodes {
		for line := range strings.Lines(node.Log()) {
			var entry struct {
				Msg, Name string
				Data      map[string]string
			}
			if json.Unmarshal([]byte(line), &entry) != nil || entry.Msg != "event" || !strings.HasPrefix(entry.Name, prefix) {
				continue
			}
			for _, field := range fields {
				entry.Name += " " + entry.Data[field]
			}
			events = append(events, entry.Name)
		}
	}
	return events
}

// awaitEvents waits for as many events as are wanted, and compares them in any order.
func awaitEvents(t *testing.T, list func() []string, want ...string) {
	t.Helper()
	testbed.Eventually(t, strings.Join(want, ", "), func() bool { return len(list()) >= len(want) })
	if got := list(); !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		t.Fatalf("the events are %q, want %q", got, want)
	}
}

func TestCreatingAndRevokingAKeyAreOneEventEachWithNoSecret(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		nodes := r.nodes(config{global: logEvents})
		old := nodes[0].CreateKey(testbed.KeySpec{Tenant: "acme"})
		nodes[0].Reload(r.caddyfile(config{global: logEvents}))
		rotated := operatorOf(t, nodes[0]).rotate(old.ID, "{}")
		for _, node := range append(nodes, nodes[0]) {
			node.RevokeKey(rotated.ID)
		}
		awaitEvents(t, func() []string { return emitted(nodes, "keygate_", "tenant", "key_id") },
			"keygate_key_created acme "+old.ID, "keygate_key_revoked acme "+old.ID,
			"keygate_key_created acme "+rotated.ID, "keygate_key_revoked acme "+rotated.ID)
		omits(t, "the log", nodes[0].Log(), old.Secret)
		omits(t, "the log", nodes[0].Log(), rotated.Secret)
	})
}

func TestAQuotaIsAnnouncedAt80And100PercentOnceAcrossNodesAndRestarts(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		nodes := r.serving(reportCost).nodes(config{global: logEvents, app: tier("plan", "1000 1h", "10 day"), handler: metered + "cost /header 10\nrefund 5xx"})
		ends := today().AddDate(0, 0, 1).Format(time.RFC3339)
		events := func() []string { return emitted(nodes, "keygate_quota", "tenant", "limit", "window", "resets_at") }
		warning := func(tenant string) string { return "keygate_quota_warning " + tenant + " 10 day " + ends }
		exhausted := func(tenant string) string { return "keygate_quota_exhausted " + tenant + " 10 day " + ends }
		spend := func(key string, times int) {
			for i := range times {
				nodes[i%len(nodes)].Get("/", key)
			}
		}

		// An estimate that fills the quota for a moment is no news.
		modest := issue(nodes[0], "modest", "plan")
		wantStatus(t, nodes[0].Get("/header?status=500", modest), 500)
		admittedWith(t, nodes[0].Get("/header?cost=7", modest), 10, 3)

		key := issue(nodes[0], "acme", "plan")
		spend(key, 8)
		awaitEvents(t, events, warning("acme"))
		spend(key, 8)
		awaitEvents(t, events, warning("acme"), exhausted("acme"))

		nodes[0].Restart()
		spend(key, 3)
		admitted(t, nodes[0].Get("/announced?cost=50", issue(nodes[0], "globex", "plan")))
		all := []string{warning("acme"), exhausted("acme"), warning("globex"), exhausted("globex")}
		awaitEvents(t, events, all...)

		operatorOf(t, nodes[0]).does("PUT", overridePath("modest"), `{"day":7}`)
		refused(t, nodes[0].Get("/", modest), "tenant_limit")
		awaitEvents(t, events, append(all, "keygate_quota_warning modest 7 day "+ends, "keygate_quota_exhausted modest 7 day "+ends)...)
	})
}

func TestAnOutageIsOneEventAsItStartsAndOneAsItEnds(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	node := r.start(config{global: logEvents})
	key := issue(node, "acme", "")
	events := func() []string { return emitted([]*testbed.Caddy{node}, "keygate_outage") }
	r.redis.Stop()
	for range 3 {
		refused(t, node.Get("/", key), "service_unavailable")
	}
	awaitEvents(t, events, "keygate_outage_started")
	node.Reload(r.caddyfile(config{global: logEvents}))
	r.redis.Start()
	awaitEvents(t, events, "keygate_outage_started", "keygate_outage_ended")
}
