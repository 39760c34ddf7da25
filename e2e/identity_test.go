package e2e

import (
	"net/http"
	"strings"
	"testing"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

var identityHeaders = []string{"X-Keygate-Tenant", "X-Keygate-Key-Id", "X-Keygate-Tier", "X-Keygate-Scopes"}

func wantIdentity(t *testing.T, saw http.Header, key testbed.Key) {
	t.Helper()
	for i, want := range []string{key.Tenant, key.ID, key.Tier, key.Scopes[0]} {
		wantHeader(t, saw, identityHeaders[i], want)
	}
}

func TestTheUpstreamLearnsTheCallerWhateverTheClientPutsInConnection(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{})
	key := node.CreateKey(testbed.KeySpec{Tenant: "acme", Tier: "pro", Scopes: []string{"orders:read"}})
	for _, headers := range [][]string{
		nil,
		{"Connection: X-Keygate-Tenant"},
		{"Connection: keep-alive, x-keygate-tenant ,X-KEYGATE-TIER", "Connection: X-Keygate-Key-Id,X-Keygate-Scopes"},
	} {
		wantIdentity(t, upstreamSaw(t, node.Get("/", key.Secret, headers...)), key)
	}
}

func TestForgedIdentityHeadersNeverReachTheUpstream(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{site: `keygate /api/* {
			anonymous /api/public
		}
		reverse_proxy {$UPSTREAM}`})
	key := node.CreateKey(testbed.KeySpec{Tenant: "acme", Tier: "pro", Scopes: []string{"orders:read"}})
	var forged []string
	for _, name := range identityHeaders {
		// Many application servers read an underscore as a hyphen.
		for _, spelling := range []string{name, strings.ReplaceAll(name, "-", "_"), strings.Replace(name, "-", "_", 1)} {
			forged = append(forged, spelling+": forged")
		}
	}
	for name, res := range map[string]testbed.Response{
		"with a key":          node.Get("/api/orders", key.Secret, forged...),
		"with no scopes":      node.Get("/api/orders", issue(node, "acme", ""), forged...),
		"anonymous":           node.Get("/api/public", "", forged...),
		"outside the matcher": node.Get("/home", "", forged...),
	} {
		admitted(t, res)
		omits(t, "the request "+name, res.Body, "forged")
	}
	wantIdentity(t, upstreamSaw(t, node.Get("/api/orders", key.Secret, forged...)), key)
}

func TestABlockWithNoHandlerStripsForgedIdentityHeadersAsTheDocsSay(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{site: `handle /api/* {
			keygate
			reverse_proxy {$UPSTREAM}
		}
		handle {
			request_header -X-Keygate-*
			reverse_proxy {$UPSTREAM}
		}`})
	res := node.Get("/home", "", "x-keygate-tenant: forged", "X_Keygate_Tier: forged")
	admitted(t, res)
	omits(t, "the request", res.Body, "forged")
}

func TestASecondHandlerCanMatchOnTheCaller(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{site: `@free vars {http.keygate.tier} free
		keygate
		keygate {
			scope @free trial
		}
		respond ok`})
	refused(t, node.Get("/", issue(node, "acme", "free")), "insufficient_scope")
	admitted(t, node.Get("/", issue(node, "globex", "pro")))
}

func TestPlaceholdersAndTheAccessLogNameTheCaller(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).start(config{site: `log
		keygate
		respond "{http.keygate.tenant} {http.keygate.key_id} {http.keygate.tier} {http.keygate.scopes} {http.keygate.remaining} {http.auth.user.id}"`})
	key := node.CreateKey(testbed.KeySpec{Tenant: "acme", Tier: "pro", Scopes: []string{"orders:read"}})
	if got, want := node.Get("/", key.Secret).Body, "acme "+key.ID+" pro orders:read 999 acme"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	testbed.Eventually(t, "the tenant in the access log", func() bool {
		return strings.Contains(node.Log(), `"user_id":"acme"`)
	})
}
