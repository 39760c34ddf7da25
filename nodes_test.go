package keygate

import (
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
)

// slowClose says when it begins, and ends when it is told.
type slowClose chan struct{}

func (c slowClose) Destruct() error {
	c <- struct{}{}
	<-c
	return nil
}

func TestAnExitWaitsForAReplacedNodeThatIsClosing(t *testing.T) {
	pool, closing, exited := &nodePool{UsagePool: caddy.NewUsagePool()}, make(slowClose), make(chan struct{})
	pool.LoadOrStore(storeID{}, closing)
	go func() { _ = pool.release(storeID{}) }()
	<-closing
	go func() { pool.closeAll(); close(exited) }()
	select {
	case <-exited:
		t.Error("the process would exit before the node's last write")
	case <-time.After(50 * time.Millisecond):
	}
	close(closing)
	<-exited
}
