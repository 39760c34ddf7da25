package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

func wantResetAt(t *testing.T, res testbed.Response, want time.Time) {
	t.Helper()
	if got := resetTime(t, res); !got.Equal(want) {
		t.Errorf("the limit resets at %v, want %v", got.UTC(), want)
	}
}

func TestQuotasEndAtMidnightOnTheFirstOrOnTheBillingDay(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.start(config{app: tier("daily", "1 day") + tier("monthly", "1 month")})
		day := today()
		tomorrow, first := day.AddDate(0, 0, 1), day.AddDate(0, 0, 1-day.Day())
		for i, c := range []struct {
			tier       string
			billingDay int
			ends       time.Time
		}{
			{"daily", 15, tomorrow},
			{"monthly", 1, first.AddDate(0, 1, 0)},
			{"monthly", tomorrow.Day(), tomorrow},
		} {
			tenant := fmt.Sprint("tenant-", i)
			key := issue(node, tenant, c.tier)
			operatorOf(t, node).does("PATCH", tenantPath(tenant), fmt.Sprintf(`{"billing_day":%d}`, c.billingDay))
			wantResetAt(t, node.Get("/", key), c.ends)
			res := node.Get("/", key)
			refused(t, res, "tenant_limit")
			if time.Now().Add(retryAfter(t, res)).Before(c.ends) {
				t.Errorf("%s: Retry-After is %v", tenant, retryAfter(t, res))
			}
		}
	})
}

func TestANewBillingDayEndsThePeriodWithoutWaitingForARequest(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.start(config{app: tier("monthly", "1 month")})
		operator, key, tomorrow := operatorOf(t, node), issue(node, "acme", "monthly"), today().AddDate(0, 0, 1)
		bill := func(day time.Time) {
			operator.does("PATCH", tenantPath("acme"), fmt.Sprintf(`{"billing_day":%d}`, day.Day()))
		}
		later := tomorrow.AddDate(0, 0, 10)
		bill(later)
		admitted(t, node.Get("/", key))
		bill(tomorrow)
		bill(later) // as if tomorrow had gone by
		wantResetAt(t, node.Get("/", key), tomorrow)
	})
}

func TestAnOverrideChangesOrAddsAQuotaAndKeepsWhatWasUsed(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.start(config{app: tier("plan", "100 1h", "1 month")})
		operator, key, day := operatorOf(t, node), issue(node, "acme", "plan"), today()
		admittedWith(t, node.Get("/", key), 1, 0)
		refused(t, node.Get("/", key), "tenant_limit")

		operator.does("PUT", overridePath("acme"), `{"month":10}`)
		admittedWith(t, node.Get("/", key), 10, 8)
		admittedWith(t, node.Get("/", issue(node, "globex", "plan")), 1, 0)

		operator.does("PUT", overridePath("acme"), `{"month":10,"day":2}`)
		res := node.Get("/", key)
		admittedWith(t, res, 2, 1)
		wantResetAt(t, res, day.AddDate(0, 0, 1))

		operator.does("DELETE", overridePath("acme"), "")
		refused(t, node.Get("/", key), "tenant_limit")
	})
}

func TestQuotasOutliveTierChangesReloadsRestartsAndKill9(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		plans := config{app: tier("small", "100 1h", "10 month", "5 day per key") + tier("large", "200 1h", "20 month", "15 day per key"),
			handler: "limit_headers ietf"}
		node := r.start(plans)
		key := issue(node, "acme", "small")
		today()
		wantLeft := func(month, day int) {
			t.Helper()
			mentions(t, node.Get("/", key).Header.Get("RateLimit"), fmt.Sprintf(`"tenant:month";a=%d;`, month), fmt.Sprintf(`"key:day";a=%d;`, day))
		}
		wantLeft(9, 4)
		operatorOf(t, node).does("PATCH", tenantPath("acme"), `{"tier":"large"}`)
		wantLeft(18, 13)
		node.Reload(r.caddyfile(plans))
		wantLeft(17, 12)
		node.Restart()
		wantLeft(16, 11)
		if r.redis == nil {
			time.Sleep(3 * time.Second) // the second that a crash may lose, on a slow disk
		}
		node.Kill()
		node.Start()
		wantLeft(15, 10)
	})
}
