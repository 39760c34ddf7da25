package e2e

import (
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestForgedTrailersNeverReachTheUpstream(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).serving(func(w http.ResponseWriter, req *http.Request) {
		_, _ = io.Copy(io.Discard, req.Body) // trailers come after it
		_ = req.Trailer.Write(w)
	}).start(config{global: allowH2C, site: "keygate /guarded {\n" + metered + "}\nreverse_proxy {$UPSTREAM}"})
	key := issue(node, "acme", "")
	for _, h2c := range []bool{false, true} {
		for path, want := range map[string]string{"/guarded": "X-Checksum: ok\r\n", "/open": "X-Checksum: ok\r\n" + costField + ": 0\r\n"} {
			req := node.Request("POST", path, key)
			req.Body, req.ContentLength = io.NopCloser(strings.NewReader("body")), -1
			req.Trailer = http.Header{"X-Checksum": {"ok"}, "X-Keygate-Tenant": {"forged"}, costField: {"0"}}
			res := openStream(t, &http.Transport{Protocols: speaking(!h2c, h2c)}, req)
			if got, err := io.ReadAll(res.Body); string(got) != want {
				t.Errorf("%s %s: the upstream got the trailers %q (%v), want %q", res.Proto, path, got, err, want)
			}
		}
	}
}
