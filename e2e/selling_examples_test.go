package e2e

import (
	"net/http"
	"strings"
	"testing"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

// startExample runs an example on loopback and on the rig's store.
func (r *rig) startExample(name string, env ...string) *testbed.Caddy {
	r.t.Helper()
	caddyfile := strings.Replace(documentedCaddyfiles(r.t)["examples/"+name+"/Caddyfile"], ":{$PORT:8080} {", ":{$PORT:8080} {\nbind 127.0.0.1", 1)
	if r.redis != nil {
		env = append(env, "KEYGATE_STORE="+patientRedis(""), "REDIS_URL="+r.redis.URL())
	}
	return testbed.StartCaddy(r.t, r.binary, caddyfile, append(env, "UPSTREAM="+r.upstream.Addr())...)
}

func TestTheSaaSExampleTakesACustomerFromSignUpToAnUpgrade(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.serving(reportCost).startExample("saas")
		owner := issue(node, "acme", "free", "keygate:keys", "read", "write")
		create := func(body string) testbed.Response {
			req := node.AdminRequest("POST", "/account/api-keys", body)
			req.URL.Host, req.Host = node.Addr(), node.Addr()
			req.Header.Set("Authorization", "Bearer "+owner)
			return node.Send(req)
		}
		reader := testbed.Decode[testbed.Key](t, create(`{"name": "reports", "scopes": ["read"]}`), http.StatusCreated).Secret
		wantStatus(t, create(`{"tier": "pro"}`), http.StatusForbidden)

		today()
		refused(t, node.Send(node.Request("POST", "/v1/orders", reader)), "insufficient_scope")
		admittedWith(t, node.Send(node.Request("POST", "/v1/orders", owner)), 60, 59)
		wantBudget(t, node.Get("/v1/export?status=500", reader), 60, 59)
		admittedWith(t, node.Get("/v1/export", reader), 60, 34)
		admittedWith(t, node.Get("/V1/Export/", reader), 60, 9)
		refused(t, node.Get("/v1/export", reader), "tenant_limit")

		succeeds(t, node, "keygate", "tenants", "set", "acme", "--tier", "pro")
		res := node.Get("/v1/export", reader)
		admittedWith(t, res, 600, 575)
		mentions(t, res.Header.Get("RateLimit"), `"tenant:month";a=999924;`)
		mentions(t, node.Get("/account/usage", reader).Body, `"units":75`)
	})
}

func TestTheLLMExampleMetersByTokens(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.serving(reportCost).startExample("llm-proxy")
		key := issue(node, "acme", "")
		generate := func(path string) testbed.Response { return node.Send(node.Request("POST", path, key)) }
		admittedWith(t, generate("/header?cost=4500"), 10000, 5500)
		wantBudget(t, generate("/?status=429"), 10000, 5500)
		admittedWith(t, generate("/announced?cost=4500"), 10000, 3500)
		refused(t, generate("/header?cost=1"), "tenant_limit")
		admitted(t, node.Get("/v1/models", key))
		wantBill(t, node, "acme", bill{admitted: 4, units: 9000, refused: 1, overTenant: 1})
	})
}

func TestTheCORSExampleLetsThePageReadEveryAnswer(t *testing.T) {
	t.Parallel()
	const origin = "https://app.example"
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.serving(func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Path == "/broken" {
				panic(http.ErrAbortHandler)
			}
			w.Header().Set("Access-Control-Allow-Origin", "*")
		}).startExample("browser-cors", "ORIGIN="+origin)
		fetch := func(method, path, key string, status int, headers ...string) testbed.Response {
			t.Helper()
			res := node.Send(node.Request(method, path, key, append(headers, "Origin: "+origin)...))
			wantStatus(t, res, status)
			wantHeader(t, res.Header, "Access-Control-Allow-Origin", origin)
			mentions(t, res.Header.Get("Access-Control-Expose-Headers"), "X-RateLimit-Remaining", "Retry-After")
			return res
		}
		fetch("OPTIONS", "/orders", "", 401)
		fetch("POST", "/public/news", "", 401)
		for range 28 {
			fetch("GET", "/public/news", "", 200)
		}
		refused(t, fetch("GET", "/public/news", "", 429), "ip_limit")

		preflight := fetch("OPTIONS", "/orders", "", 204, "Access-Control-Request-Method: POST")
		mentions(t, preflight.Header.Get("Access-Control-Allow-Headers"), "Authorization")
		key := issue(node, "acme", "")
		wantBudget(t, fetch("POST", "/orders", key, 200), 100, 99)
		r.wantUpstreamCount(29)
		fetch("GET", "/broken", key, 502)
	})
}

func TestTheSaaSExampleKeepsNoMonthlyCounterForStrangers(t *testing.T) {
	t.Parallel()
	res := onEmbedded(t).startExample("saas").Get("/v1/orders", "")
	refused(t, res, "missing_key")
	wantHeader(t, res.Header, "RateLimit-Policy", `"ip";q=60;w=60`)
}
