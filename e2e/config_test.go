package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

// refusesToStart returns the last thing that the node said.
func refusesToStart(t *testing.T, node *testbed.Caddy) string {
	t.Helper()
	err := node.TryStart()
	if err == nil {
		t.Fatal("the node started")
	}
	return err.Error()
}

func TestBadConfigurationIsRefusedWithTheFileTheLineAndTheFix(t *testing.T) {
	t.Parallel()
	const here = " # here"
	for name, tc := range map[string]struct {
		config
		fix string
	}{
		"unknown global option":  {config{app: "windw 1m" + here}, "window"},
		"unknown handler option": {config{handler: "scopes a" + here}, "key_header"},
		"window with no unit":    {config{app: "window 60" + here}, "60s"},
		"count is not a number":  {config{app: tier("plan", "many"+here)}, "number"},
		"negative count":         {config{app: tier("plan", "-1"+here)}, "0"},
		"unknown subject":        {config{app: tier("plan", "5 per user"+here)}, "tenant"},
		"not a boolean":          {config{app: "enabled maybe" + here}, "false"},
		"two stores":             {config{app: "redis" + here}, "embedded"},
		"negative cost":          {config{handler: "cost -1" + here}, "0"},
		"scope with no scopes":   {config{handler: "scope /orders" + here}, "scope"},
		"no key header":          {config{handler: "key_header" + here}, "key_header"},
	} {
		t.Run(name, func(t *testing.T) {
			r := onEmbedded(t)
			before, _, _ := strings.Cut(r.caddyfile(tc.config), here)
			position := fmt.Sprintf("Caddyfile:%d", strings.Count(before, "\n")+1)
			mentions(t, fails(t, r.reserve(tc.config), "validate"), position, tc.fix)
		})
	}
}

func TestLimitsThatWouldShareACounterAreRefused(t *testing.T) {
	t.Parallel()
	mentions(t, fails(t, onEmbedded(t).reserve(config{app: tier("plan", "5", "9 60s")}), "validate"), "plan")
}

func TestTheEnvironmentNeverSwitchesTheStore(t *testing.T) {
	t.Parallel()
	r := onRedis(t)
	redisURL := "REDIS_URL=" + r.redis.URL()

	undecided := r.reserve(config{store: "# none"}, redisURL)
	mentions(t, fails(t, undecided, "validate"), "REDIS_URL", "embedded")

	unset := r.reserve(config{store: "redis {env.NO_SUCH_URL}"}, redisURL)
	mentions(t, fails(t, unset, "validate"), "NO_SUCH_URL")

	embedded := r.start(config{store: "embedded"}, redisURL)
	admitted(t, embedded.Get("/", issue(embedded, "acme", "")))
	if size, err := r.redis.Client().DBSize(t.Context()).Result(); size != 0 || err != nil {
		t.Errorf("an embedded node left %d values in Redis (%v)", size, err)
	}
}

func TestTheLogAtStartGivesTheStoreAndTheLimits(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.start(config{app: tier("gold", "4321")})
		store := "embedded"
		if r.redis != nil {
			store = r.redis.Addr()
		}
		mentions(t, strings.Join(keygateLog(node, "info"), "\n"), store, "gold", "4321")
	})
}

func TestTheJSONFormBehavesAsTheCaddyfileDoes(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.start(config{
			app:     "scope_group staff orders:read\n" + tier("plan", "10", "6 1h per key"),
			handler: "scope /orders orders:read\ncost /orders 2\nanonymous /public",
		})
		asJSON := succeeds(t, node, "adapt")
		node.Reload(r.caddyfile(config{site: "respond unguarded"}))
		wantStatus(t, node.Admin("POST", "/load", asJSON), 200)

		admittedWith(t, node.Get("/orders", issue(node, "acme", "plan", "staff")), 6, 4)
		refused(t, node.Get("/orders", issue(node, "acme", "plan")), "insufficient_scope")
		admitted(t, node.Get("/public", ""))
	})
}

func TestAKeyHeaderThatCaddyWouldDropIsRefused(t *testing.T) {
	t.Parallel()
	reading := func(fields, server string) config {
		return config{global: "servers {\n" + server + "\n}", handler: "allow_key_in_logs\nkey_header " + fields}
	}
	for fix, c := range map[string]config{
		"`expected_underscore_headers Api_key`": reading("api_key", "expected_underscore_headers other_*"),
		"`expected_dot_headers Api.key`":        reading("api.key", "protocols h1"),
		"Api-Key":                               reading("api_key api-key", "expected_underscore_headers api_key"),
	} {
		mentions(t, fails(t, onEmbedded(t).reserve(c), "validate"), fix)
	}

	node := onEmbedded(t).start(reading("api_key my.key X-Token", "expected_underscore_headers API_KEY\nexpected_dot_headers my.*"))
	key := issue(node, "acme", "")
	for _, field := range []string{"api_key", "my.key", "X-Token"} {
		admitted(t, node.Get("/", "", field+": "+key))
	}
}

func TestJSONWithAMissingNumberOrAStrayFieldIsRefused(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{app: tier("free", "5"), site: "keygate {\ncost /a 2\n}\nrespond ok"})
	const limits, costs = "/config/apps/keygate/tiers/free/limits", "/config/apps/http/servers/srv0/routes/0/handle/0/costs"
	for _, c := range [][3]string{
		{limits, `{"window":"day"}`, "needs the field"}, {limits, `{"count":null,"window":"day"}`, "needs the field"},
		{limits, `null`, "needs the field"}, {limits, `{"count":1,"windw":"day"}`, "windw"}, {costs, `{}`, "needs the field"},
	} {
		var res testbed.Response
		testbed.Eventually(t, "the admin endpoint to answer", func() bool { // each try replaces it
			var err error
			res, err = node.Do(node.AdminRequest("POST", c[0], c[1]))
			return err == nil
		})
		mentions(t, res.Body, c[2])
	}
}
