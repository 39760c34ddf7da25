package e2e

import (
	"reflect"
	"testing"
	"time"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

// boundedKey is bounded in every respect, and may manage its tenant's keys.
const boundedKey = `{"tenant":"acme","tier":"pro","scopes":["keygate:keys","orders:*","reader"],"limit":50,
	"allowed_ips":["127.0.0.0/24"],"expires_at":"2999-01-01T00:00:00Z"}`

func TestSelfServiceManagesKeysWithinItsOwnBounds(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{app: "scope_group reader docs:read", site: managedSite})
	issue(node, "acme", "enterprise") // the tenant's default tier is not the key's to give
	self, own := operatorOf(t, node).holding(boundedKey)

	heir, want := self.create(`{"scopes":["orders:read"]}`), own.KeySpec
	if want.Scopes = []string{"orders:read"}; !reflect.DeepEqual(heir.KeySpec, want) {
		t.Errorf("the new key is %+v, want %+v", heir.KeySpec, want)
	}
	self.does("PATCH", keyPath(heir.ID), `{"scopes":["orders:eu:*","reader","docs:read","keygate:keys"],"limit":49,"allowed_ips":["127.0.0.1"],`+expiresIn(time.Hour)+`}`)
	next := self.rotate(heir.ID, `{"grace":"1m"}`)
	admittedWith(t, node.Get("/", next.Secret), 49, 48)
	self.does("DELETE", keyPath(next.ID), "")

	// What a key gives up, it cannot take back.
	self.does("PATCH", keyPath(own.ID), `{"limit":10}`)
	self.cannot("PATCH", keyPath(own.ID), `{"limit":50}`, 403, "a higher limit")
	self.rotate(own.ID, "")
	self.cannot("GET", "/api-keys", "", 401, "invalid_key")
}

func TestSelfServiceCanNeitherObtainNorChangeAStrongerKey(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{app: "scope_group reader docs:read\nscope_group writer docs:write", site: managedSite})
	m := operatorOf(t, node)
	issue(node, "acme", "enterprise")
	self, own := m.holding(boundedKey)
	weaker := self.create(`{}`)
	for more, excess := range map[string]string{
		`{"tier":"enterprise"}`:                     "another tier",
		`{"tier":"free"}`:                           "another tier",
		`{"tier":null}`:                             "another tier",
		`{"scopes":["orders:read","billing:read"]}`: "the scope billing:read",
		`{"scopes":["ordersx"]}`:                    "the scope ordersx",
		`{"scopes":["*"]}`:                          "the scope *",
		`{"scopes":["docs:*"]}`:                     "the scope docs:*",
		`{"scopes":["writer"]}`:                     "the scope writer",
		`{"scopes":["keygate:admin"]}`:              "the scope keygate:admin",
		`{"limit":51}`:                              "a higher limit",
		`{"limit":null}`:                            "a higher limit",
		`{"expires_at":"2999-01-01T00:00:01Z"}`:     "a longer life",
		`{"expires_at":null}`:                       "a longer life",
		`{"allowed_ips":["127.0.0.0/23"]}`:          "more addresses",
		`{"allowed_ips":["127.0.0.1","192.0.2.1"]}`: "more addresses",
		`{"allowed_ips":["::ffff:127.0.0.0/104"]}`:  "more addresses",
		`{"allowed_ips":["::/0"]}`:                  "more addresses",
		`{"allowed_ips":[]}`:                        "more addresses",
	} {
		self.cannot("POST", "/api-keys", more, 403, excess)
		self.cannot("PATCH", keyPath(own.ID), more, 403, excess)
		self.cannot("PATCH", keyPath(weaker.ID), more, 403, excess)

		stronger := keyPath(self.create(`{}`).ID)
		m.does("PATCH", stronger, more)
		self.cannot("POST", stronger+"/rotate", "", 403, excess)
		self.cannot("PATCH", stronger, `{"name":"mine"}`, 403, excess)
		self.cannot("DELETE", stronger, "", 403, excess)
	}

	everything, _ := m.holding(`{"tenant":"acme","scopes":["keygate:keys","*","keygate:*"]}`)
	everything.cannot("POST", "/api-keys", `{"scopes":["keygate:admin"]}`, 403, "the scope keygate:admin")
	everything.cannot("POST", "/api-keys", `{"limit":10001}`, 403, "a higher limit")

	// A key's own limit would outlast the override.
	m.does("PUT", overridePath("acme"), `{"key_limit":20000}`)
	everything.cannot("POST", "/api-keys", `{"limit":10001}`, 403, "a higher limit")
	m.does("PUT", overridePath("acme"), `{"key_limit":5}`)
	everything.cannot("POST", "/api-keys", `{"limit":6}`, 403, "a higher limit")
}

func TestSelfServiceSeesNoOtherTenantAndNoAdminRoute(t *testing.T) {
	t.Parallel()
	m := operatorOf(t, onEmbedded(t).start(config{site: managedSite}))
	self, own := m.holding(`{"tenant":"acme","scopes":["keygate:keys"]}`)
	foreign := m.create(`{"tenant":"acme2"}`)

	for _, id := range []string{foreign.ID, "0000000000000000"} {
		for _, method := range []string{"GET", "PATCH", "DELETE"} {
			self.cannot(method, keyPath(id), "", 404, "there is no such key")
		}
		self.cannot("POST", keyPath(id)+"/rotate", "", 404, "there is no such key")
		self.cannot("GET", "/limits?key_id="+id, "", 404, "there is no such key")
	}
	for _, tenant := range []string{"acme2", "unknown"} {
		self.cannot("POST", "/api-keys", `{"tenant":"`+tenant+`"}`, 403, "another tenant")
		self.cannot("GET", "/api-keys?tenant="+tenant, "", 404, "no such tenant")
		self.cannot("GET", "/limits?tenant="+tenant, "", 404, "no such tenant")
	}
	if got := allPages[testbed.Key](self, "/api-keys?limit=1"); len(got) != 1 || got[0].ID != own.ID {
		t.Errorf("it lists %v", got)
	}
	self.cannot("PATCH", tenantPath("acme"), `{"tier":"pro"}`, 403, "keygate:admin")
	self.cannot("PUT", overridePath("acme"), `{"limit":999}`, 403, "keygate:admin")
	self.cannot("POST", tenantPath("acme")+"/reset", "", 403, "keygate:admin")
	self.cannot("GET", "/admin/audit?tenant=acme", "", 403, "keygate:admin")
	admitted(t, m.node.Get("/", foreign.Secret))
}

func TestSelfServiceStopsAtAHundredActiveKeysAcrossNodes(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	m, other := operatorOf(t, r.start(config{site: managedSite})), r.start(config{site: managedSite})
	self, _ := m.holding(`{"tenant":"acme","scopes":["keygate:keys"]}`)
	expired, spare := self.create(`{`+expiresIn(4*time.Second)+`}`), self.create(`{}`)
	time.Sleep(time.Until(expired.ExpiresAt))

	callers := []manager{self, {t, other, self.key}}
	wantTally(t, hammer(4, upTo(110), func(i int) (testbed.Response, error) {
		return callers[i%2].node.Do(callers[i%2].request("POST", "/api-keys", `{}`))
	}), tally{201: 98, 403: 12})
	self.cannot("PATCH", keyPath(expired.ID), `{"expires_at":null}`, 403, "100 active keys")
	self.cannot("POST", keyPath(spare.ID)+"/rotate", `{"grace":"1h"}`, 403, "100 active keys")

	self.does("DELETE", keyPath(self.rotate(spare.ID, "").ID), "")
	self.create(`{}`)
	m.create(`{"tenant":"acme"}`)
}

func TestOneTenantCannotFloodTheAuditTrail(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	m, other := operatorOf(t, r.start(config{site: managedSite})), r.start(config{site: managedSite})
	first, renamed := m.holding(`{"tenant":"acme","scopes":["keygate:keys"]}`)
	second, _ := m.holding(`{"tenant":"acme","scopes":["keygate:keys"]}`)

	callers := []manager{first, {t, other, second.key}}
	wantTally(t, hammer(16, upTo(1010), func(i int) (testbed.Response, error) {
		return callers[i%2].node.Do(callers[i%2].request("PATCH", keyPath(renamed.ID), `{"name":"again"}`))
	}), tally{200: 1000, 403: 10})
	second.cannot("PATCH", keyPath(renamed.ID), `{"name":"more"}`, 403, "1000 times within a day")

	neighbour, own := m.holding(`{"tenant":"globex","scopes":["keygate:keys"]}`)
	neighbour.does("PATCH", keyPath(own.ID), `{"name":"mine"}`)
	m.does("PATCH", keyPath(renamed.ID), `{"name":"leaked"}`)
	second.does("DELETE", keyPath(renamed.ID), "")
}

func TestSelfServiceGainsNoBudgetWithoutALastingCeiling(t *testing.T) {
	t.Parallel()
	m := operatorOf(t, onEmbedded(t).start(config{app: tier("free", "2 per key", "1 shadow"), site: managedSite}))
	self, own := m.holding(`{"tenant":"acme","scopes":["keygate:keys"]}`)
	self.cannot("POST", "/api-keys", `{}`, 403, "no tenant limit")

	// Nor can it pin today's limit on a key, to keep after a move to a lower tier.
	self.cannot("PATCH", keyPath(own.ID), `{"limit":2}`, 403, "no tenant limit")

	// Rotation is allowed, since it brings no new budget.
	key := m.create(`{"tenant":"acme"}`)
	admittedWith(t, m.node.Get("/", key.Secret), 2, 1)
	admittedWith(t, m.node.Get("/", self.rotate(key.ID, `{"grace":"1h"}`).Secret), 2, 0)

	m.does("PUT", overridePath("acme"), `{"limit":10,`+expiresIn(time.Hour)+`}`)
	self.cannot("POST", "/api-keys", `{}`, 403, "no tenant limit")
	m.does("PUT", overridePath("acme"), `{"limit":10}`)
	self.create(`{}`)
}

func TestSelfServiceRaisesNoKeyLimitWithoutACeiling(t *testing.T) {
	t.Parallel()
	m := operatorOf(t, onEmbedded(t).start(config{app: tier("free", "2 per key"), site: managedSite}))
	self, _ := m.holding(`{"tenant":"acme","tier":"pro","scopes":["keygate:keys"],"limit":1000}`)
	other := keyPath(self.create(`{"limit":5}`).ID)
	self.does("PATCH", other, `{"limit":6}`)

	m.does("PATCH", tenantPath("acme"), `{"tier":"free"}`)
	self.cannot("PATCH", other, `{"limit":1000}`, 403, "no tenant limit")
	self.does("PATCH", other, `{"name":"renamed"}`)
	self.does("PATCH", other, `{"limit":1}`)
}
