package keygate

import (
	"context"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddy-keygate/keygate/internal/node"
)

// nodes holds a node for each store in use. A reload starts the new config
// before it stops the old one, so keys, counters and connections carry on.
var nodes = &nodePool{UsagePool: caddy.NewUsagePool()}

// herald speaks for the running config's node. Others linger for their last requests, or belong to a config that may be rejected.
var herald = &node.Herald{Sidelined: func(n *node.Node) bool {
	app := activeApp()
	return app != nil && app.node.Load() != n
}}

func init() {
	// By now the servers have finished their requests.
	caddy.OnExit(func(context.Context) { nodes.closeAll() })
}

type nodePool struct {
	*caddy.UsagePool
	// releasing is read-locked for each node that may have left the pool and still be closing.
	releasing sync.RWMutex
}

// release closes a node if no other config uses it.
func (p *nodePool) release(id storeID) error {
	p.releasing.RLock()
	defer p.releasing.RUnlock()
	_, err := p.Delete(id)
	return err
}

// closeAll returns once every node has made its last write.
func (p *nodePool) closeAll() {
	p.releasing.Lock()
	defer p.releasing.Unlock()
	p.Range(func(_, value any) bool {
		n := value.(*node.Node)
		if err := n.Destruct(); err != nil {
			n.Log().Error("closing the store", zap.Error(err))
		}
		return true
	})
}
