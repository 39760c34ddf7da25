package e2e

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

// floodWithStrangers sends count requests, each with a key and an address of its
// own, and wants a 401 for each. It pipelines them on bare connections, because
// net/http's client under the race detector would take minutes.
func floodWithStrangers(t *testing.T, node *testbed.Caddy, first, count int) {
	t.Helper()
	const clients = 20
	var wg sync.WaitGroup
	var unauthorized atomic.Int64
	for client := range clients {
		conn, err := net.Dial("tcp", node.Addr())
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		var requests []byte
		for n := first + client; n < first+count; n += clients {
			connection := "keep-alive"
			if n+clients >= first+count {
				connection = "close"
			}
			requests = fmt.Appendf(requests, "GET / HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer %s\r\n"+
				"X-Forwarded-For: 2001:db8:%x:%x::1\r\nConnection: %s\r\n\r\n", inventedKey(n), n>>16, n&0xffff, connection)
		}
		// A failure on either side shows as missing answers.
		wg.Go(func() { _, _ = conn.Write(requests) })
		wg.Go(func() {
			answers, _ := io.ReadAll(conn)
			unauthorized.Add(int64(bytes.Count(answers, []byte("HTTP/1.1 401 "))))
		})
	}
	wg.Wait()
	if got := int(unauthorized.Load()); got != count {
		t.Errorf("%d of %d requests got 401", got, count)
	}
}

func TestInventedKeysAndAddressesLeaveNothingBehind(t *testing.T) {
	const warmUp, flood = 1000, 100_000
	onBothStores(t, func(t *testing.T, r *rig) {
		t.Parallel() // with each other only, to share the wait at the end
		r.binary = xcaddyBinary(t)
		node := r.start(config{global: trustLoopback, app: tier("anonymous", "10 1s")})
		key := issue(node, "acme", "")
		floodWithStrangers(t, node, 0, warmUp)
		heap, series, lines := liveHeap(t, node), metricLines(t, node), strings.Count(node.Log(), "\n")

		floodWithStrangers(t, node, warmUp, flood)

		admitted(t, node.Get("/", key))
		if grown := strings.Count(node.Log(), "\n") - lines; grown > 20 {
			t.Errorf("the log grew by %d lines", grown)
		}
		if grown := metricLines(t, node) - series; grown > 50 {
			t.Errorf("the metrics grew by %d lines", grown)
		}
		// Remembering as little as each address would take more than this.
		testbed.Eventually(t, "the heap to shrink", func() bool { return liveHeap(t, node)-heap < 20*flood })
	})
}
