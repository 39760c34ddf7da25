package testbed

import (
	"context"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
)

// SentinelMasterName is the name under which the sentinels know the group.
const SentinelMasterName = "keygate"

// SentinelPatience is the silence after which the sentinels give up a master. They
// can take a second to connect to a new one, so with less they may depose that one too.
const SentinelPatience = 1500 * time.Millisecond

const sentinelConfig = `sentinel monitor %[1]s 127.0.0.1 %[2]d 2
sentinel down-after-milliseconds %[1]s %[3]d
sentinel failover-timeout %[1]s 3000
`

// Sentinel is a master, two replicas and three sentinels that fail over after
// SentinelPatience.
type Sentinel struct {
	Servers   []*Redis // the first starts as the master
	Sentinels []*Redis
	t         TB
	watchers  []*redis.SentinelClient
	client    *redis.Client
}

// StartSentinel runs the group and waits until it is able to fail over. The
// extra arguments go to the data servers.
func StartSentinel(t TB, extraArgs ...string) *Sentinel {
	t.Helper()
	master := StartRedis(t, extraArgs...)
	s := &Sentinel{t: t, Servers: []*Redis{master}}
	for range 2 {
		follow := []string{"--replicaof", "127.0.0.1", strconv.Itoa(master.port)}
		s.Servers = append(s.Servers, StartRedis(t, slices.Concat(follow, extraArgs)...))
	}
	// Sentinels look for replicas at once, and then only every ten seconds.
	for _, replica := range s.Servers[1:] {
		replica.awaitReplication()
	}
	for range 3 {
		s.addSentinel(master)
	}
	ctx := context.Background()
	for _, watcher := range s.watchers {
		Eventually(t, "the sentinels to find the whole group", func() bool {
			group := watcher.Master(ctx, SentinelMasterName).Val()
			return group["num-slaves"] == "2" && group["num-other-sentinels"] == "2"
		})
	}
	s.client = redis.NewFailoverClient(&redis.FailoverOptions{
		MasterName: SentinelMasterName, SentinelAddrs: s.Addrs(), ReadTimeout: patience,
	})
	t.Cleanup(func() { _ = s.client.Close() })
	return s
}

func (s *Sentinel) addSentinel(master *Redis) {
	s.t.Helper()
	r := StartLoneSentinel(s.t, master.port)
	watcher := redis.NewSentinelClient(&redis.Options{Addr: r.Addr()})
	s.t.Cleanup(func() { _ = watcher.Close() })
	s.Sentinels, s.watchers = append(s.Sentinels, r), append(s.watchers, watcher)
}

// Master returns the server that most sentinels name as the master. Just after
// a failure that is still the one that failed.
func (s *Sentinel) Master() *Redis {
	s.t.Helper()
	var master *Redis
	Eventually(s.t, "the sentinels to agree on a master", func() bool {
		votes := map[string]int{}
		for _, watcher := range s.watchers {
			if addr := watcher.GetMasterAddrByName(context.Background(), SentinelMasterName).Val(); len(addr) == 2 {
				votes[net.JoinHostPort(addr[0], addr[1])]++
			}
		}
		for _, server := range s.Servers {
			if votes[server.Addr()] > len(s.watchers)/2 {
				master = server
			}
		}
		return master != nil
	})
	return master
}

// Addrs returns host:port of every sentinel.
func (s *Sentinel) Addrs() []string { return addrs(s.Sentinels) }

// URL returns a URL for redis.ParseFailoverURL that names every sentinel.
func (s *Sentinel) URL() string { return groupURL(s.Sentinels, "master_name="+SentinelMasterName) }

// Client returns a shared client that follows the master. Do not close it.
func (s *Sentinel) Client() *redis.Client { return s.client }
