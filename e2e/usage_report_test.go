package e2e

import (
	"encoding/csv"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

func TestUsageComesPerKeyByHourAndByDayBetweenFromAndTo(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.start(config{app: tier("plan", "9 1h", "6 1h per key"), handler: "cost /free 0\ncost 3\nscope /admin admin"})
		operator, spec := operatorOf(t, node), testbed.KeySpec{Tenant: "acme", Tier: "plan"}
		first, second, day, began := node.CreateKey(spec), node.CreateKey(spec), today(), time.Now()
		for _, key := range []testbed.Key{first, second} {
			for _, path := range []string{"/", "/", "/", "/free", "/admin"} {
				node.Get(path, key.Secret)
			}
		}
		refused(t, node.Get("/", inventedKey(1)), "invalid_key")

		want := map[string]bill{
			first.ID:  {admitted: 3, units: 6, refused: 2, overKey: 1, outOfScope: 1},
			second.ID: {admitted: 2, units: 3, refused: 3, overTenant: 2, outOfScope: 1},
		}
		for by, length := range map[string]time.Duration{"hour": time.Hour, "day": 24 * time.Hour} {
			rows := operator.usageRows("by=" + by)
			for _, row := range rows {
				if row.Tenant != "acme" || !row.Start.Equal(began.Truncate(length)) && !row.Start.Equal(time.Now().Truncate(length)) {
					t.Errorf("by %s there is the row %+v", by, row)
				}
			}
			if got := billsByKey(rows); !maps.Equal(got, want) {
				t.Errorf("by %s the usage is %+v, want %+v", by, got, want)
			}
			sum := map[string]bill{"": {admitted: 5, units: 9, refused: 5, overKey: 1, overTenant: 2, outOfScope: 2}}
			if got := billsByKey(operator.usageRows("per=tenant&by=" + by)); !maps.Equal(got, sum) {
				t.Errorf("by %s the tenant's usage is %+v, want %+v", by, got, sum)
			}
		}

		date := func(days int) string { return day.AddDate(0, 0, days).Format(time.DateOnly) }
		for query, rows := range map[string]int{
			"from=" + date(0) + "&to=" + date(1): 2, "to=" + date(0) + "T00:00:01Z": 2,
			"to=" + date(0): 0, "from=" + date(1): 0, "tenant=acm": 0, "per=key": 2, "per=tenant": 1,
		} {
			if got := operator.usageRows(query); len(got) != rows {
				t.Errorf("?%s gives %+v, want %d rows", query, got, rows)
			}
		}
		for query, phrase := range map[string]string{
			"by=week": "by:", "per=tier": "per:", "tenant=": "tenant:",
			"from=monday": "from:", "format=xml": "format:", "from=" + date(0) + "&to=" + date(0): "to:",
		} {
			operator.cannot("GET", "/usage?"+query, "", http.StatusBadRequest, phrase)
		}
	})
}

func TestUsageAsCSVHoldsNoFormulaWhateverATenantIsCalled(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.start(config{handler: "cost 2"})
		today()
		cells := map[string]string{
			"=1+1": "'=1+1", "+1": "'+1", "-1": "'-1", "@SUM(A1)": "'@SUM(A1)", "＝1": "'＝1", `"=1`: `'"=1`,
			"a;=1": "a;'=1", "'a": "''a", `a,"b"`: `a,"b"`, "a-b@c.d": "a-b@c.d", "*": "*", `[a]\`: `[a]\`,
		}
		want := map[string]string{"tenant": "key_id admitted units"}
		for tenant, cell := range cells {
			key := node.CreateKey(testbed.KeySpec{Tenant: tenant})
			admitted(t, node.Get("/", key.Secret))
			wantBill(t, node, tenant, bill{admitted: 1, units: 2})
			want[cell] = key.ID + " 1 2"
		}

		req := node.AdminRequest("GET", "/keygate/usage", "")
		req.Header.Set("Accept", "text/csv")
		res := node.Send(req)
		wantHeader(t, res.Header, "Content-Type", "text/csv; charset=utf-8")
		lines, err := csv.NewReader(strings.NewReader(res.Body)).ReadAll()
		got := map[string]string{}
		for _, line := range lines {
			got[line[1]] = strings.Join(line[2:5], " ")
		}
		if err != nil || !maps.Equal(got, want) {
			t.Errorf("got %q (%v), want %q", got, err, want)
		}
	})
}

func TestAKeyReadsOnlyItsOwnTenantsUsageAndReadingIsNoUsage(t *testing.T) {
	t.Parallel()
	onBothStores(t, func(t *testing.T, r *rig) {
		node := r.start(config{site: managedSite})
		today()
		admitted(t, node.Get("/", issue(node, "acme", "")))
		admitted(t, node.Get("/", issue(node, "acme-2", "")))
		for _, scopes := range []string{``, `"keygate:keys","*"`} {
			customer, _ := operatorOf(t, node).holding(fmt.Sprintf(`{"tenant":"acme","scopes":[%s]}`, scopes))
			for _, query := range []string{"", "tenant=", "tenant=acme"} {
				if rows := customer.usageRows(query); len(rows) != 1 || rows[0].Tenant != "acme" || rows[0].Admitted != 1 {
					t.Errorf("?%s gives %+v", query, rows)
				}
			}
			omits(t, "the CSV", customer.does("GET", "/usage?format=csv", ""), "acme-2")
			customer.cannot("GET", "/usage?tenant=acme-2", "", http.StatusForbidden, "its own tenant")
		}
		if rows := (manager{t, node, issue(node, "staff", "", "keygate:admin")}).usageRows(""); len(rows) != 2 {
			t.Errorf("an admin sees %+v", rows)
		}
		refused(t, node.Get("/api/usage", ""), "missing_key")
	})
}
