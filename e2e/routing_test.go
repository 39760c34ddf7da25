package e2e

import (
	"net/http"
	"testing"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

func TestKeygateRunsBeforeWhatItGuardsWithNoOrderOption(t *testing.T) {
	t.Parallel()
	const proxy = "reverse_proxy {$UPSTREAM}\n"
	r := onEmbedded(t)
	node := r.start(config{})
	key := issue(node, "acme", "")
	for _, site := range []string{
		proxy + "keygate",
		"respond ok\nkeygate",
		"handle {\n" + proxy + "}\nkeygate",
		"handle /v1/* {\n" + proxy + "}\nkeygate",
		"handle_path /v1/* {\n" + proxy + "}\nkeygate",
		"route {\n" + proxy + "}\nkeygate",
		"handle /v1/* {\n" + proxy + "keygate\n}",
		"route {\nkeygate\n" + proxy + "}",
		"@v1 path /v1/*\n" + proxy + "keygate @v1",
	} {
		node.Reload(r.caddyfile(config{site: site}))
		if without, with := node.Get("/v1/a", ""), node.Get("/v1/a", key); without.Status != 401 || with.Status != 200 {
			t.Errorf("got %d with no key and %d with one, on:\n%s", without.Status, with.Status, site)
		}
	}
}

func TestANamedRouteKeepsAllItsHandlers(t *testing.T) {
	t.Parallel()
	proxy := "reverse_proxy " + testbed.StartUpstream(t).Addr()
	for named, site := range map[string]string{
		"keygate": proxy, "header X-A b\nkeygate": proxy, "keygate_api /m\nkeygate": proxy, "keygate\n" + proxy: "",
	} {
		node := testbed.StartCaddy(t, caddyBinary, "&(guard) {\n"+named+"\n}\n:{$PORT} {\nbind 127.0.0.1\ninvoke guard\n"+site+"\n}")
		refused(t, node.Get("/", ""), "missing_key")
		admittedWith(t, node.Get("/", issue(node, "acme", "")), 100, 99)
		mentions(t, node.Get("/", issue(node, "globex", "")).Body, "globex")
	}
}

func TestOneDirectiveIsACompleteSetup(t *testing.T) {
	t.Parallel()
	upstream := testbed.StartUpstream(t)
	node := testbed.StartCaddy(t, caddyBinary, ":{$PORT} {\nbind 127.0.0.1\nkeygate\nreverse_proxy "+upstream.Addr()+"\n}")
	refused(t, node.Get("/", ""), "missing_key")
	admittedWith(t, node.Get("/", issue(node, "acme", "")), 100, 99)
}

func TestCORSPreflightsPassFreeAndOtherOptionsRequestsDoNot(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.start(config{app: tier("anonymous", "1"), site: `@preflight {
				method OPTIONS
				header Origin *
				header Access-Control-Request-Method *
			}
			keygate {
				anonymous @preflight
				cost @preflight 0
			}
			reverse_proxy {$UPSTREAM}`})
		options := func(headers ...string) testbed.Response {
			return node.Send(node.Request(http.MethodOptions, "/", "", headers...))
		}
		preflight := []string{"Origin: https://app.example", "Access-Control-Request-Method: POST"}
		for range 3 {
			admitted(t, options(preflight...))
		}
		refused(t, options(), "missing_key")
		refused(t, options(), "ip_limit")
		admitted(t, options(preflight...))
	})
}

// Caddy's matchers see such a path resolved, and the upstream gets it as it was sent.
func TestADotSegmentGetsPastNoRule(t *testing.T) {
	t.Parallel()
	r := onEmbedded(t)
	node := r.start(config{app: tier("free", "100 1h") + "zone admin {\nlimit 20 1h\n}", site: `@guarded not path /health
		keygate @guarded {
			anonymous /public/*
			scope /admin/* staff
			zone /admin/* admin
			cost /public/* 0
			cost /admin/* 10
		}
		reverse_proxy {$UPSTREAM}`})
	customer, staff := issue(node, "acme", ""), issue(node, "globex", "", "staff")
	for _, path := range []string{
		"/admin/../public/a", "/admin/%2e%2e%2fpublic/a", "/admin/..%2fhealth", "/admin/a/../..", "/public/..;/admin/a", "/public/..%5cadmin/a",
	} {
		refused(t, node.Get(path, ""), "missing_key")
		refused(t, node.Get(path, customer), "insufficient_scope")
	}
	r.wantUpstreamCount(0)

	res := node.Get("/admin/../public/a", staff)
	admitted(t, res)
	wantHeader(t, res.Header, "X-RateLimit-Remaining", "10")
	admitted(t, node.Get("/public/a..b/..c", ""))
}

func TestBlocksThatShareAnUpstreamRefuseDotSegmentsAsTheDocsSay(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{site: `@dots vars_regexp {path} [/\\]\.\.
		route {
			respond @dots 400
			handle /public/* {
				reverse_proxy {$UPSTREAM}
			}
			handle {
				keygate
				reverse_proxy {$UPSTREAM}
			}
		}`})
	for _, path := range []string{"/orders/../public/a", "/orders/%2e%2e%2fpublic/a", "/public/a%5c..%5c..%5corders"} {
		wantStatus(t, node.Get(path, ""), http.StatusBadRequest)
	}
	admitted(t, node.Get("/public/a", ""))
	refused(t, node.Get("/orders", ""), "missing_key")
}

func TestARewriteThatDropsTheLeadingSlashGetsPastNoRule(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{site: "uri replace /api \"\"\nkeygate {\nscope /admin* admin\n}\nrespond ok"})
	key := issue(node, "acme", "")
	for _, path := range []string{"/api/admin", "/apiadmin", "/api../admin", "/api%2e%2e/admin"} {
		refused(t, node.Get(path, key), "insufficient_scope")
	}
	for _, path := range []string{"/api", "/api/orders", "/apiorders"} {
		admitted(t, node.Get(path, key))
	}
}
