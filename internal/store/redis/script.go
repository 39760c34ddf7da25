package redis

import (
	goredis "github.com/redis/go-redis/v9"
)

// script is Lua that can be called inside a pipeline, where goredis.Script
// cannot recover from NOSCRIPT.
type script struct {
	source, hash string
}

func newScript(source string) script {
	return script{source, goredis.NewScript(source).Hash()}
}

// appendCall appends the start of a command, up to its arguments. Sending the body
// also loads the script on whichever server runs it.
func (s script) appendCall(args []any, withBody bool, keys []string) []any {
	if withBody {
		args = append(args, "eval", s.source, len(keys))
	} else {
		args = append(args, "evalsha", s.hash, len(keys))
	}
	for i := range keys {
		args = append(args, &keys[i]) // a string would be copied to the heap
	}
	return args
}

func isNoScript(err error) bool {
	return err != nil && goredis.HasErrorPrefix(err, "NOSCRIPT")
}
