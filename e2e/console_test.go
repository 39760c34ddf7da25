package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/browser"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

// consoleConfig has windows that no test outlasts.
var consoleConfig = config{
	site: managedSite,
	app:  tier("free", "10 24h") + tier("pro", "1000 24h", "50000 month"),
}

func sendRequests(node *testbed.Caddy, key string, count int) {
	for range count {
		node.Get("/", key)
	}
}

func TestConsoleLeadsFromTheOverviewToATenant(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		today() // the overview starts afresh at midnight
		node := r.start(consoleConfig)
		sendRequests(node, issue(node, "acme", "free", "orders:read"), 13)
		sendRequests(node, issue(node, "globex", "pro"), 20)
		b := consoleOn(t, node, "").signIn(staffKey(node).Secret)

		b.sees("Healthy")
		b.seesIn("Requests", "30 admitted", "3 refused")
		b.seesIn("Busiest tenants", "globex pro\t20\t0\nacme free\t10\t3")
		b.seesIn("Near a limit", "acme", "10 of 10")
		omits(t, "the list of those near a limit", b.text(`[aria-label="Near a limit"]`), "globex")

		b.click("acme")
		b.seesIn("Limits", "10 per 24h", "10 of 10", "Resets in 24 hours")
		b.await(`named("[role=meter]", "10 per 24h").ariaValueNow === "100"`)
		b.seesIn("Usage", "Last 24 hours", "10 admitted", "3 refused")
		b.click("30 days")
		b.seesIn("Usage", "Last 30 days", "10 admitted")
		mentions(t, strings.Join(b.requested(), " "), "/usage?tenant=acme&per=tenant&by=day")
		b.seesIn("Keys", "orders:read", "Active")
		b.seesIn("Override", "None")
		b.seesIn("Audit trail", "Key created", "operator")
		b.opens("Limits")
		b.sees("One key", "All keys")
	})
}

func TestConsoleFindsTenants(t *testing.T) {
	node := onEmbedded(t).start(consoleConfig)
	for i := range 60 {
		issue(node, fmt.Sprintf("shop-%02d", i), "")
	}
	leaked := issue(node, "EU/Acme & Söhne?#%", "")
	b := consoleOn(t, node, "#/tenants").signIn(staffKey(node).Secret)
	const rowsAre = `settled && document.querySelectorAll("tbody tr").length == %s`

	b.await(rowsAre, "50")
	b.click("Show more")
	b.await(rowsAre, "62")
	b.fill("Search", "P-1")
	b.await(rowsAre, "10")
	b.fill("Search", "nobody")
	b.sees("No tenant matches")
	b.fill("Search", "acme")
	b.press(kb.Enter)
	b.seesIn("Keys", leaked[:8])

	b.click("Tenants")
	b.fill("Search", leaked)
	b.sees("The whole key")
	b.closes("Find")
	b.await(`document.querySelector("h1").textContent === %s`, "EU/Acme & Söhne?#%")
	omits(t, "a URL", strings.Join(b.requested(), "\n"), leaked)

	b.tolerate("status of 404")
	b.run(`location.hash = "#/tenants/nobody"`)
	b.sees("There is no such tenant")
}

func TestConsoleCreatesRotatesAndRevokesKeys(t *testing.T) {
	node := onRedis(t).start(consoleConfig)
	staff := staffKey(node)
	b := consoleOn(t, node, "").signIn(staff.Secret)
	for _, name := range []string{"clipboard-read", "clipboard-write"} {
		allow := browser.SetPermissionParams{Permission: &browser.PermissionDescriptor{Name: name}, Setting: "granted"}
		if _, err := chromedp.CallBrowser(b.ctx, browser.SetPermission, allow); err != nil {
			t.Fatal(err)
		}
	}

	b.opens("Create key")
	b.fill("Tenant", "acme")
	b.fill("Name", "Shop")
	b.fill("Tier", "pro")
	b.fill("Scopes", "orders:read, orders:write")
	b.fill("Own limit", "7")
	b.fill("Expires", "2099-01-31T12:00")
	b.fill("Allowed IPs", "nowhere")
	b.tolerate("status of 400")
	b.click("Create key")
	b.sees("Allowed IPs:")
	b.fill("Allowed IPs", "127.0.0.0/8")
	b.click("Create key")
	first := b.newSecret()
	b.press(kb.Escape + kb.Escape) // a slip of the finger must not lose it
	b.click("Copy")
	b.sees("Copied")
	if copied := inPage[string](b, "navigator.clipboard.readText()"); copied != first {
		t.Errorf("the clipboard holds %q, want %q", copied, first)
	}
	b.closes("Done")
	b.seesIn("Keys", "Shop", "pro", "orders:read, orders:write", "From 127.0.0.0/8", "Ends in")
	admittedWith(t, node.Get("/", first), 7, 6)

	b.opens("Rotate Shop")
	b.fill("The old key", "1h")
	b.click("Rotate key")
	second := b.newSecret()
	b.closes("Done")
	b.seesIn("Keys", "In grace")
	admitted(t, node.Get("/", first))

	b.opens("Rotate Shop")
	b.click("Rotate key")
	third := b.newSecret()
	b.closes("Done")
	b.seesIn("Keys", "Rotated")
	refused(t, node.Get("/", second), "invalid_key")

	revokeThird := "Revoke Shop (" + third[:8]
	b.opens(revokeThird)
	b.closes("Cancel")
	admitted(t, node.Get("/", third))
	b.opens(revokeThird)
	b.closes("Revoke key")
	b.seesIn("Keys", "Revoked")
	refused(t, node.Get("/", third), "invalid_key")
	b.seesIn("Audit trail", "Key revoked", "Key rotated", "key:"+staff.ID)

	keepsNoKey(b, node, staff.Secret, first, second, third)
	browserDoes(b, chromedp.Reload())
	b.sees("Admin key")
}

// keepsNoKey checks that the page stored nothing, called only its node, and left no key in sight.
func keepsNoKey(b *browserTab, node *testbed.Caddy, secrets ...string) {
	b.t.Helper()
	b.await(`localStorage.length + sessionStorage.length === 0 && document.cookie === "" && history.state === null`)
	if stores := inPage[int](b, "Promise.all([indexedDB.databases(), caches.keys()]).then((all) => all.flat().length)"); stores != 0 {
		b.t.Errorf("the page made %d databases or caches", stores)
	}
	traces := inPage[string](b, `document.documentElement.outerHTML + [...document.querySelectorAll("input")].map((i) => i.value)`) + node.Log()
	for _, entry := range browserDoes(b, chromedp.NavigationEntries()).Entries {
		traces += entry.URL
	}
	for _, url := range b.requested() {
		if traces += url; !strings.HasPrefix(url, node.URL()+"/api/") && !strings.HasPrefix(url, "data:") {
			b.t.Errorf("the page requested %s", url)
		}
	}
	for _, secret := range secrets {
		if strings.Contains(traces, secret) {
			b.t.Errorf("%s is in the page, a URL or the log", secret)
		}
	}
}

func TestConsoleChangesATenant(t *testing.T) {
	node := onEmbedded(t).start(consoleConfig)
	key := issue(node, "acme", "free")
	b := consoleOn(t, node, "#/tenants/acme").signIn(staffKey(node).Secret)

	b.opens("Change tier")
	b.fill("Tier", "pro")
	b.closes("Change tier")
	b.seesIn("Limits", "1,000 per 24h", "50,000 per month")
	b.seesIn("Audit trail", "tier: free → pro")
	admittedWith(t, node.Get("/", key), 1000, 999)
	b.seesIn("Limits", "1 of 1,000") // with no click

	b.opens("Set override")
	b.fill("Tenant limit", "5")
	b.fill("Reason", "Runaway job")
	b.fill("Expires", "2099-01-31T12:00")
	b.closes("Save override")
	b.seesIn("Override", "5 per 24h", "Runaway job", "Jan 31, 2099, 12:00")
	admittedWith(t, node.Get("/", key), 5, 3)

	b.opens("Edit override")
	b.fill("Tenant limit", "0")
	b.closes("Save override")
	b.seesIn("Override", "0 per 24h", "Runaway job", "Jan 31, 2099, 12:00")
	wantStatus(t, node.Get("/", key), http.StatusTooManyRequests)

	// Each of these asks first, and does nothing if the answer is no.
	for _, step := range []struct {
		button, confirm, shown string
		status                 int
	}{
		{"Remove override", "Remove override", "Override removed", http.StatusOK},
		{"Suspend", "Suspend tenant", "This tenant is suspended", http.StatusForbidden},
		{"Resume", "Resume tenant", "suspended: yes → no", http.StatusOK},
		{"Reset counters", "Reset counters", "Counters reset", http.StatusOK},
	} {
		trail := operatorOf(t, node).does("GET", "/admin/audit", "")
		b.opens(step.button)
		b.closes("Cancel")
		if operatorOf(t, node).does("GET", "/admin/audit", "") != trail {
			t.Errorf("%s made a change before it was confirmed", step.button)
		}
		b.opens(step.button)
		b.closes(step.confirm)
		b.sees(step.shown)
		wantStatus(t, node.Get("/", key), step.status)
	}
	admittedWith(t, node.Get("/", key), 1000, 998)
}

func TestConsoleWorksByKeyboardAlone(t *testing.T) {
	node := onEmbedded(t).start(consoleConfig)
	key := issue(node, "acme", "free")
	sendRequests(node, key, 2)
	b := consoleOn(t, node, "")
	focusIsOn := func(name string) {
		t.Helper()
		b.await(`settled && nameOf(document.activeElement).startsWith(%s)`, name)
	}
	tabTo := func(name string) {
		t.Helper()
		testbed.Eventually(t, "Tab to reach "+name, func() bool {
			b.press(kb.Tab)
			return inPage[bool](b, `const at = document.activeElement; nameOf(at).startsWith(%s) && getComputedStyle(at).outlineStyle !== "none"`, name)
		})
	}

	focusIsOn("Admin key")
	b.press(staffKey(node).Secret + kb.Enter)
	focusIsOn("Overview")
	// One event, as from a keyboard: press sends the character apart, where no page can hold it back.
	browserCall(b, input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: "keyDown", Key: "/", Text: "/"})
	focusIsOn("Search")
	b.press("acm" + kb.Enter)
	b.seesIn("Usage", "2 admitted")
	focusIsOn("acme")

	tabTo("Requests by hour")
	b.press(strings.Repeat(kb.ArrowLeft, 3))
	b.seesIn("Usage", "0 admitted")

	// Enter alone never confirms a destructive step, and Escape gives the focus back.
	tabTo("Revoke")
	for _, leave := range []string{kb.Enter, kb.Escape} {
		b.press(kb.Enter)
		focusIsOn("Cancel")
		b.press(leave)
		b.await("front === document.body")
		focusIsOn("Revoke")
	}
	admitted(t, node.Get("/", key))
	b.press(kb.Enter)
	tabTo("Revoke key")
	b.press(kb.Enter)
	b.seesIn("Keys", "Revoked")
	focusIsOn("Keys")
	refused(t, node.Get("/", key), "invalid_key")

	tabTo("Create key")
	b.press(kb.Enter)
	focusIsOn("Name")
	b.press("Typed" + kb.Enter)
	admitted(t, node.Get("/", b.newSecret()))
	tabTo("Done")
	b.press(kb.Enter)
	b.seesIn("Keys", "Typed")
	tabTo("Sign out")
	b.press(kb.Enter)
	focusIsOn("Admin key")
}

func TestConsoleShowsMarkupAsText(t *testing.T) {
	today() // the overview starts afresh at midnight
	const tenant, markup = "<script>", `<img src=x onerror="alert(1)">`
	node := onEmbedded(t).start(consoleConfig)
	sendRequests(node, node.CreateKey(testbed.KeySpec{Tenant: tenant, Name: markup}).Secret, 10)
	b := consoleOn(t, node, "").signIn(staffKey(node).Secret)
	asText := func(phrases ...string) {
		t.Helper()
		b.sees(phrases...)
		b.await(`!document.body.querySelector("script, img")`)
	}

	b.seesIn("Near a limit", tenant)
	asText(tenant)
	b.click("Audit trail")
	asText(markup, tenant)
	b.click("Tenants")
	asText("Find a key", tenant)
	b.click(tenant)
	b.opens("Set override")
	asText(tenant)
	b.fill("Daily quota", "5")
	b.fill("Reason", markup)
	b.closes("Save override")
	b.seesIn("Override", markup)
	b.opens("Revoke")
	asText(markup)
}

func TestConsoleEditsAnOverrideWithoutMovingItsExpiry(t *testing.T) {
	m := operatorOf(t, onEmbedded(t).start(consoleConfig))
	issue(m.node, "acme", "free")
	const expiry = `"expires_at":"2099-01-31T12:00:45Z"`
	m.does("PUT", overridePath("acme"), `{"limit":5,`+expiry+`}`)
	b := consoleOn(t, m.node, "#/tenants/acme").signIn(staffKey(m.node).Secret)

	b.opens("Edit override")
	b.fill("Tenant limit", "6")
	b.closes("Save override")
	mentions(t, m.does("GET", overridePath("acme"), ""), `"limit":6`, expiry)
}
