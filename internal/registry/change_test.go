package registry

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/caddy-keygate/keygate/internal/store"
	"github.com/caddy-keygate/keygate/internal/testbed"
)

// lostReplies makes each commit, and reports a failure.
type lostReplies struct{ store.Records }

func (s lostReplies) Commit(ctx context.Context, c store.Commit) error {
	return errors.Join(s.Records.Commit(ctx, c), errors.New("no reply"))
}

func TestACreationWhoseReplyIsLostNamesTheKey(t *testing.T) {
	f := followThrough(t, testbed.StartRedis(t).URL(), func(r store.Records) store.Records { return lostReplies{r} })
	view, err := f.CreateKey(t.Context(), f.by, NewKey{Tenant: "acme"})
	f.await(view, "works")
	if err == nil || !strings.Contains(err.Error(), view.ID) || strings.Contains(err.Error(), view.Key) {
		t.Fatalf("the key %s was made, and the error is: %v", view.ID, err)
	}
}
