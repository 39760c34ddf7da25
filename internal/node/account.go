package node

import (
	"cmp"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/caddy-keygate/keygate/internal/meter"
	"github.com/caddy-keygate/keygate/internal/plan"
	"github.com/caddy-keygate/keygate/internal/problem"
	"github.com/caddy-keygate/keygate/internal/registry"
	"github.com/caddy-keygate/keygate/internal/store"
	"github.com/caddy-keygate/keygate/internal/usage"
)

// Account is all that can be worked out once for a caller's requests in a set of zones.
//
// On a long tail of keys each object that a request follows is a cache miss. So
// what the usual request needs is either in this one, or shared by many accounts.
type Account struct {
	// An account holds for one plan and one Caller, until its key or override expires.
	plan  *plan.Plan
	until registry.Time
	// confirmed is the last edition of the records in which the key's hash led to this Caller.
	confirmed atomic.Uint64
	hash      registry.Hash
	used      atomic.Bool
	// Suspended is the tenant's.
	Suspended bool
	// AllowedIPs is the key's. None allows all.
	AllowedIPs []netip.Prefix
	// Series is for the handler to keep the metric series of the last outcome in.
	Series atomic.Pointer[Series]

	Caller Caller
	Who    usage.Who
	Tier   string
	Scopes plan.Scopes
	// ScopesText is Scopes as a header shows them.
	ScopesText string
	OnOutage   plan.Outage
	Usage      usage.Tab

	Limits      []*Limit
	firstLimits [2]*Limit
	quotas      []quota
	meter.Account
}

// Series is the counters that one outcome of an account's requests advances.
type Series struct {
	Outcome  string
	Counters []interface{ Inc() }
}

// Limit is a bucket without its counter's name, which all accounts on the same terms share.
type Limit struct {
	plan.Bucket
	// SizeText is Size as a header shows it.
	SizeText string
	// Refusal is for the handler to keep the limit's 429 in.
	Refusal atomic.Pointer[problem.Problem]
}

func (n *Node) openAccount(p *plan.Plan, c *Caller, zones plan.Zones, now registry.Time) *Account {
	k, t := c.Key.Unpack(), c.Tenant.Unpack()
	s := c.subject(p, k, t, now)
	a := &Account{
		plan: p, until: math.MaxInt64, Caller: *c, Suspended: t != nil && t.Suspended,
		Who: usage.Who{Tenant: s.Tenant, Key: c.Identity.Key}, Tier: p.Tier(s.Tier), OnOutage: p.OnOutage(zones),
	}
	if a.Tier != s.Tier {
		n.logStrayTier(s.Tier)
	}
	if s.Override != nil {
		a.until = cmp.Or(t.Override.ExpiresAt, a.until)
	}
	if k != nil {
		a.Who.Key, a.Who.Issued = k.ID, true
		a.hash, a.until, a.AllowedIPs = k.Hash, min(a.until, cmp.Or(k.ExpiresAt, a.until)), k.AllowedIPs
		a.Scopes = p.Scopes(k.Scopes)
		a.ScopesText = strings.Join(a.Scopes, " ")
	}
	a.Usage, a.Limits = n.Usage.Tab(a.Who), a.firstLimits[:0]
	buckets := p.Buckets(s, zones)
	for i, b := range buckets {
		a.Limits = append(a.Limits, n.sharedLimit(b))
		if b.Window.IsCalendar() && b.Per == plan.PerTenant && !b.Shadow {
			a.quotas = append(a.quotas, quota{limit: i})
		}
	}
	a.Open(n.Meter, s.Group(), counters(buckets))
	return a.touch()
}

func (n *Node) sharedLimit(b plan.Bucket) *Limit {
	b.Name = ""
	l, _ := n.limits.LoadOrCompute(b, func() (*Limit, bool) {
		return &Limit{Bucket: b, SizeText: strconv.FormatInt(b.Size(), 10)}, false
	})
	return l
}

// counters puts the names in one string, which is one cache miss and one object to collect.
func counters(buckets []plan.Bucket) []store.Counter {
	all, names := make([]store.Counter, len(buckets)), make([]string, len(buckets))
	for i, b := range buckets {
		all[i], names[i] = b.Counter, b.Name
	}
	rest := strings.Join(names, "")
	for i, name := range names {
		all[i].Name, rest = rest[:len(name)], rest[len(name):]
	}
	return all
}

// touch keeps the account from the next sweep.
func (a *Account) touch() *Account {
	if !a.used.Load() {
		a.used.Store(true)
	}
	return a
}
