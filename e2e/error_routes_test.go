package e2e

import (
	"net/http"
	"testing"
)

func TestAHandlerInHandleErrorsTakesOverTheRequest(t *testing.T) {
	t.Parallel()
	const site = `keygate {
		cost 2
		refund 503
		limit_headers both
	}
	error /refunded 503
	error 502
	handle_errors {
		keygate {
			zone /zoned wide
			` + metered + `
		}
		reverse_proxy {$UPSTREAM} {
			header_up X-Left {http.keygate.remaining}
		}
	}`
	node := onEmbedded(t).serving(func(w http.ResponseWriter, req *http.Request) {
		wantHeader(t, req.Header, "Authorization")
		wantHeader(t, req.Header, "X-Keygate-Tenant", "acme")
		w.Header().Set("X-RateLimit-Limit", "7")
		w.Header().Set("X-Left", req.Header.Get("X-Left"))
		w.Header().Set(costField, "10")
	}).start(config{app: tier("plan", "100 1h") + "zone wide {\nlimit 1000 1h\n}", site: site})
	key := issue(node, "acme", "plan")
	for _, c := range []struct {
		path, unsettled string
		left            int
	}{{"/billed", "98", 98}, {"/zoned", "96", 96}, {"/refunded", "95", 86}} {
		res := node.Get(c.path, key, "X-Keygate-Tenant: forged")
		admittedWith(t, res, 100, c.left)
		wantHeader(t, res.Header, "X-Left", c.unsettled)
		mentions(t, res.Header.Get("RateLimit-Policy"), `"tenant:1h";q=100;`)
		wantHeader(t, res.Header, costField)
	}
	wantBill(t, node, "acme", bill{admitted: 3, units: 14})
}
