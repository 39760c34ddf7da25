package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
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

func TestAClientThatBreaksItsOwnBodyGetsNoRefund(t *testing.T) {
	t.Parallel()
	node := onEmbedded(t).serving(func(_ http.ResponseWriter, req *http.Request) {
		_, _ = io.Copy(io.Discard, req.Body)
		panic(http.ErrAbortHandler)
	}).start(config{site: "request_body {\nmax_size 5\n}\nkeygate {\nrefund 413 5xx\n}\nreverse_proxy {$UPSTREAM}"})
	for tenant, c := range map[string]struct {
		chunks string
		status int
		units  int64
	}{
		"broken":    {"4\r\nwork\r\nno size\r\n", http.StatusBadGateway, 1},
		"whole":     {"4\r\nwork\r\n0\r\n\r\n", http.StatusBadGateway, 0},
		"too-large": {"8\r\ntoo much\r\n0\r\n\r\n", http.StatusRequestEntityTooLarge, 0},
	} {
		key := issue(node, tenant, "")
		conn, err := net.Dial("tcp", node.Addr())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer %s\r\nTransfer-Encoding: chunked\r\n\r\n%s", key, c.chunks)
		res, err := http.ReadResponse(bufio.NewReader(conn), nil)
		if err != nil || res.StatusCode != c.status {
			t.Fatalf("%s: got %v (%v), want status %d", tenant, res, err, c.status)
		}
		res.Body.Close()
		wantBill(t, node, tenant, bill{admitted: 1, units: c.units})
	}
}

func TestAnUpstreamThatFailsDuringAnUploadIsRefunded(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
		_, _ = req.Body.Read(make([]byte, 1))
		panic(http.ErrAbortHandler)
	}))
	upstream.Config.Protocols = speaking(false, true)
	upstream.Start()
	t.Cleanup(upstream.Close)
	node := onEmbedded(t).start(config{global: allowH2C, site: "keygate {\nrefund 5xx\n}\nreverse_proxy h2c://" + upstream.Listener.Addr().String()})
	body, upload := io.Pipe()
	defer upload.Close()
	go func() { _, _ = io.WriteString(upload, "start") }()
	req := node.Request("POST", "/", issue(node, "acme", ""))
	req.Body, req.ContentLength = body, -1
	if res := openStream(t, &http.Transport{Protocols: speaking(false, true)}, req); res.StatusCode != http.StatusBadGateway {
		t.Fatalf("got status %d", res.StatusCode)
	}
	wantBill(t, node, "acme", bill{admitted: 1})
}
