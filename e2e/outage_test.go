package e2e

import (
	"net"
	"strings"
	"testing"
	"time"

	"github.com/caddy-keygate/keygate/internal/node"
	"github.com/caddy-keygate/keygate/internal/testbed"
)

func TestUnderLocalEachNodeEnforcesTheLimitsByItself(t *testing.T) {
	t.Parallel()
	r := onRedis(t, "--appendfsync", "always") // or a slow disk may lose the last charge
	cfg := config{app: "on_outage local\n" + tier("free", "3 1h"), handler: "anonymous /public"}
	a, b := r.start(cfg), r.start(cfg)
	revoked := a.CreateKey(testbed.KeySpec{Tenant: "acme"})
	a.RevokeKey(revoked.ID)
	key := issue(a, "acme", "")
	admittedWith(t, b.Get("/", key), 3, 2)

	r.redis.Kill()
	for _, n := range []*testbed.Caddy{a, b} {
		for left := 2; left >= 0; left-- {
			admittedWith(t, n.Get("/", key), 3, left)
		}
		n.Reload(r.caddyfile(cfg)) // which hands out no new budget
		refused(t, n.Get("/", key), "tenant_limit")
		admittedWith(t, n.Get("/public", ""), 3, 2)
		refused(t, n.Get("/", revoked.Secret), "invalid_key")
		refused(t, n.Get("/", inventedKey(1)), "service_unavailable")
		awaitHealth(t, n, node.Degraded)
	}
	status := shell{t: t, node: a}.exits(exitUnavailable, "status").Stdout
	mentions(t, status, "degraded", "local", "Outage since", "Cause")

	r.redis.Start()
	awaitHealth(t, a, node.Healthy)
	admittedWith(t, a.Get("/", key), 3, 1) // Redis's own count again
	hasRow(t, succeeds(t, a, "keygate", "status"), "Status:", "ok")
	wantOneOutage(t, a, r.redis.Addr())
}

func TestLocalLastsOnlyAsLongAsItIsTold(t *testing.T) {
	const patience = 3 * time.Second
	r := onRedis(t)
	n := r.start(config{app: "on_outage local " + patience.String(), site: managedSite})
	key := issue(n, "acme", "enterprise")

	r.redis.Kill()
	admitted(t, n.Get("/", key))
	time.Sleep(patience)
	refused(t, n.Get("/", key), "service_unavailable")
	if h := awaitHealth(t, n, node.Unavailable); h.OutageSince == nil || h.Cause == "" {
		t.Errorf("health is %+v", h)
	}
	public := n.Get("/api/health", "")
	wantStatus(t, public, 503)
	omits(t, "the site's health", public.Body, r.redis.Addr())

	r.redis.Start()
	recovers(t, n, key, time.Minute)
}

func TestWhereZonesDifferTheStrictestOutageModeWins(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	n := r.start(config{
		app: `environment development
			on_outage open
			zone counted {
				limit 1 1h
				on_outage local
			}
			zone shut {
				limit 5 1h
				on_outage closed
			}`,
		handler: "zone /counted* counted\nzone /shut shut\nzone /counted/shut shut",
	})
	key := issue(n, "acme", "")

	r.redis.Kill()
	admittedWith(t, n.Get("/", key), 100, 100)
	refused(t, n.Get("/shut", key), "service_unavailable")
	refused(t, n.Get("/counted/shut", key), "service_unavailable")
	admittedWith(t, n.Get("/counted", key), 1, 0)
	refused(t, n.Get("/counted", key), "tenant_limit")
}

func TestAZoneThatIsOffHasNoOutageModeInASecondHandler(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	n := r.start(config{app: "on_outage local", site: "keygate\nkeygate {\nzone auth\n}\nrespond ok"}, "AUTH_RATE_LIMIT_ENABLED=false")
	key := issue(n, "acme", "")

	r.redis.Kill()
	testbed.Eventually(t, "the keys to go stale", func() bool { return awaitHealth(t, n, "degraded").KeysAge > 2 })
	admitted(t, n.Get("/", key))
}

func TestAFullRedisIsOneOutageAndStillTakesRevocations(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	closed, local := r.start(config{}), r.start(config{app: "on_outage local"})
	leaked, key := closed.CreateKey(testbed.KeySpec{Tenant: "acme"}), issue(closed, "acme", "")
	limitMemory := func(bytes string) { redisDid(t, r.redis.Client().ConfigSet(t.Context(), "maxmemory", bytes)) }

	limitMemory("1")
	for range 20 {
		refused(t, closed.Get("/", key), "service_unavailable")
		admitted(t, local.Get("/", key))
	}
	awaitHealth(t, closed, node.Unavailable, "OOM")
	operatorOf(t, closed).cannot("POST", "/api-keys", `{"tenant":"acme"}`, 503, "OOM")
	closed.RevokeKey(leaked.ID)
	eventuallyRefused(t, local, leaked.Secret, "invalid_key")

	limitMemory("0")
	recovers(t, closed, key, time.Minute)
	wantOneOutage(t, closed, "OOM")
}

func TestARedisThatKeepsFillingUpIsLoggedAsOneOutage(t *testing.T) {
	r := onRedis(t)
	n := r.start(config{})
	key := issue(n, "acme", "enterprise")
	for range 3 {
		redisDid(t, r.redis.Client().ConfigSet(t.Context(), "maxmemory", "1"))
		eventuallyRefused(t, n, key, "service_unavailable")
		redisDid(t, r.redis.Client().ConfigSet(t.Context(), "maxmemory", "0"))
		recovers(t, n, key, time.Minute)
	}
	wantOneOutage(t, n, "OOM")
}

func TestAChargeWhoseReplyIsLostIsNotSentAgain(t *testing.T) {
	t.Parallel()
	for mode, start := range map[string]func(testbed.TB, ...string) *testbed.Redis{
		"single": testbed.StartRedis, "cluster": testbed.StartLoneCluster,
	} {
		t.Run(mode, func(t *testing.T) {
			r, counter := newRig(t, start(t)), "ratelimit:api:tenant:acme:1h"
			relay := testbed.StartRelay(t, r.redis.Addr())
			if mode == "cluster" {
				_, port, _ := net.SplitHostPort(relay.Addr())
				redisDid(t, r.redis.Client().ConfigSet(t.Context(), "cluster-announce-port", port))
				counter += ":{acme}"
			}
			n := r.start(config{store: patientRedis(relay.URL(), "mode "+mode), app: tier("free", "100 1h")})
			key := issue(n, "acme", "")
			admittedWith(t, n.Get("/", key), 100, 99)

			billed(t, n, "acme") // no write of the usage is left to take the open connection
			relay.DropReplies()
			answer := make(chan testbed.Response, 1)
			go func() {
				res, _ := n.Do(n.Request("GET", "/", key)) // an error shows as status 0
				answer <- res
			}()
			awaitUsed(t, r.redis, counter, 2)
			relay.Cut() // an EOF, which go-redis would answer by sending the command again
			relay.Restore()
			refused(t, <-answer, "service_unavailable")

			recovers(t, n, key, time.Minute)
			admittedWith(t, n.Get("/", key), 100, 96)
			r.wantUpstreamCount(3)
		})
	}
}

func TestANodeThatCannotHearOfARevocationStopsWithinTwoSeconds(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*testbed.Relay){"cut": (*testbed.Relay).Cut, "hung": (*testbed.Relay).Hang} {
		t.Run(name, func(t *testing.T) {
			r := onRedis(t)
			relay := testbed.StartRelay(t, r.redis.Addr())
			// With limits off no charge can fail, so only the keys' age stops the node.
			writer, deaf := r.start(config{}), r.start(config{store: hastyRedis(relay.URL()), app: "enabled false"})
			key := writer.CreateKey(testbed.KeySpec{Tenant: "acme"})
			admitted(t, deaf.Get("/", key.Secret))

			fault(relay)
			writer.RevokeKey(key.ID)
			time.Sleep(2 * time.Second)
			refused(t, deaf.Get("/", key.Secret), "service_unavailable")

			relay.Restore()
			eventuallyRefused(t, deaf, key.Secret, "invalid_key")
			r.wantUpstreamCount(1)
		})
	}
}

func TestAnIdleNodeOnAReplicaIsNotHealthy(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	redisDid(t, r.redis.Client().Do(t.Context(), "replicaof", "127.0.0.1", testbed.FreePort(t)))
	awaitHealth(t, r.start(config{}), node.Unavailable, "is a replica")
}

func TestATenantCanRevokeOnAFullRedisAndSeesNoInternals(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	n := r.start(config{site: "keygate_api /api"})
	own := n.CreateKey(testbed.KeySpec{Tenant: "acme", Scopes: []string{"keygate:keys"}})
	redisDid(t, r.redis.Client().ConfigSet(t.Context(), "maxmemory", "1"))

	res := n.Get("/api/limits", own.Secret)
	refused(t, res, "service_unavailable")
	omits(t, "a tenant's error", res.Body, "OOM")
	wantStatus(t, n.Send(n.Request("DELETE", "/api/api-keys/"+own.ID, own.Secret)), 204)
}

func TestANewPasswordDoesNotCostANodeItsOnlyCopy(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	n := r.start(config{})
	key := issue(n, "acme", "")
	redisDid(t, r.redis.Client().FlushAll(t.Context()))
	redisDid(t, r.redis.Client().Do(t.Context(), "acl", "setuser", "next", "on", ">word", "~*", "+@all"))
	n.Reload(strings.Replace(r.caddyfile(config{}), "redis://", "redis://next:word@", 1))

	awaitHealth(t, n, node.Unavailable, "export")
	operator := shell{t: t, node: n}
	operator.piping(operator.run("export")).run("import", "-")
	eventuallyAdmitted(t, n, key)
}
