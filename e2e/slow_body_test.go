package e2e

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"testing"
	"time"
)

// callSlowly sends a call's body only after its key has been checked and meanwhile has run.
func (m manager) callSlowly(method, path, body string, meanwhile func()) (status int) {
	m.t.Helper()
	conn, err := new(net.Dialer).DialContext(m.t.Context(), "tcp", m.node.Addr())
	if err != nil {
		m.t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	replies := bufio.NewReader(conn)
	send := func(text string) int {
		fmt.Fprint(conn, text)
		res, err := http.ReadResponse(replies, nil)
		if err != nil {
			m.t.Fatal(err)
		}
		_ = res.Body.Close()
		return res.StatusCode
	}
	const head = "%s /api%s HTTP/1.1\r\nHost: %s\r\nAuthorization: Bearer %s\r\n" +
		"Content-Type: application/json\r\nContent-Length: %d\r\nExpect: 100-continue\r\n\r\n"
	if status := send(fmt.Sprintf(head, method, path, m.node.Addr(), m.key, len(body))); status != http.StatusContinue {
		m.t.Fatalf("%s %s got %d before its body", method, path, status)
	}
	meanwhile()
	return send(body)
}

func TestACallFailsIfItsKeyIsStoppedBeforeItsBodyArrives(t *testing.T) {
	t.Parallel()
	m := operatorOf(t, onEmbedded(t).start(config{app: "window 1h", site: managedSite}))
	customer := issue(m.node, "acme", "")
	admittedWith(t, m.node.Get("/", customer), 100, 99)
	for _, c := range []struct{ method, path, body string }{
		{"PATCH", tenantPath("staff"), `{"suspended":false}`},
		{"POST", "/api-keys", `{"tenant":"elsewhere","scopes":["keygate:admin"]}`},
		{"POST", tenantPath("acme") + "/reset", `{}`},
		{"POST", "/admin/find-key", `{"key":"` + customer + `"}`},
		{"POST", "/admin/import?dry_run=true", `{"key":"` + customer + `","tenant":"acme"}`},
		{"POST", "/admin/import", `{"key":"` + customer + `","tenant":"other"}`},
	} {
		admin, key := m.holding(`{"tenant":"staff","scopes":["keygate:admin"]}`)
		suspended := admin.callSlowly(c.method, c.path, c.body, func() { m.does("PATCH", tenantPath("staff"), `{"suspended":true}`) })
		m.does("PATCH", tenantPath("staff"), `{"suspended":false}`)
		revoked := admin.callSlowly(c.method, c.path, c.body, func() { m.does("DELETE", keyPath(key.ID), "") })
		if suspended != http.StatusForbidden || revoked != http.StatusForbidden {
			t.Errorf("%s %s got %d after a suspension, and %d after a revocation", c.method, c.path, suspended, revoked)
		}
	}
	admittedWith(t, m.node.Get("/", customer), 100, 98)
}
