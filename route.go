package keygate

import (
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/caddy-keygate/keygate/internal/plan"
)

// route is what a handler's rules say of one request.
type route struct {
	guarded, anonymous bool
	scopes             []string
	zones              plan.Zones
	cost               int64
}

// isOpen reports whether a request needs no key.
func (rt *route) isOpen() bool { return rt.anonymous && len(rt.scopes) == 0 }

// route fills in rt, which starts as unguarded.
func (h *Handler) route(r *http.Request, rt *route) (err error) {
	r = rooted(r)
	// In doubt, each matcher gives the answer that is worse for the client.
	inDoubt := mayClimb(r.URL.Path)
	matches := func(m *Matcher, worse bool) bool {
		if inDoubt && len(m.sets) > 0 {
			return worse
		}
		matched, matchErr := m.sets.AnyMatchWithError(r)
		err = cmp.Or(err, matchErr)
		return matched
	}
	if h.management {
		*rt = route{guarded: true, zones: plan.ManageZone, cost: 1}
		return nil
	}
	if !matches(&h.Matcher, true) {
		return err
	}
	*rt = route{guarded: true, zones: plan.TierZone, cost: 1}
	for i := 0; i < len(h.Anonymous) && !rt.anonymous; i++ {
		rt.anonymous = matches(&h.Anonymous[i], false)
	}
	for i := range h.Scopes {
		if rule := &h.Scopes[i]; !matches(&rule.Matcher, true) {
			continue
		} else if rt.scopes == nil {
			rt.scopes = slices.Clip(rule.Scopes)
		} else {
			rt.scopes = append(rt.scopes, rule.Scopes...)
		}
	}
	for i := range h.Zones {
		if matches(&h.Zones[i].Matcher, true) {
			rt.zones |= h.Zones[i].zone
		}
	}
	var dearest int64
	for i := range h.Costs {
		if rule := &h.Costs[i]; matches(&rule.Matcher, false) {
			rt.cost = rule.Cost
			break
		} else if inDoubt {
			dearest = max(dearest, rule.Cost)
		}
	}
	rt.cost = max(rt.cost, dearest)
	return err
}

// rooted gives back the leading slash that a rewrite took off a path. No
// matcher for /admin fits "admin", but file_server serves it all the same.
func rooted(r *http.Request) *http.Request {
	if r.URL.Path == "" || r.URL.Path[0] == '/' {
		return r
	}
	request, url := *r, *r.URL
	request.URL, url.Path, url.RawPath = &url, "/"+url.Path, "/"+url.EscapedPath()
	return &request
}

var dotSegment = regexp.MustCompile(`[/\\]\.\.([/\\;]|$)`)

// mayClimb reports whether a path has what some server takes for a .. segment. Caddy
// matches it resolved and proxies it as it came, so the upstream may serve another route.
func mayClimb(path string) bool { return strings.Contains(path, "..") && dotSegment.MatchString(path) }
