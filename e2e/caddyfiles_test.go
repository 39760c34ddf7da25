package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/caddy-keygate/keygate/internal/testbed"
)

var caddyfileBlock = regexp.MustCompile("(?ms)^[ \t]*```caddyfile[ \t]*\n(.*?)^[ \t]*```")

// documentedCaddyfiles returns, by position, every Caddyfile that a reader
// might copy: the files, and the caddyfile blocks in Markdown.
func documentedCaddyfiles(t *testing.T) map[string]string {
	t.Helper()
	repo, found := os.DirFS(repoRoot), map[string]string{}
	err := fs.WalkDir(repo, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		switch name := entry.Name(); {
		case entry.IsDir():
			if name == ".git" || name == "bin" || name == "dist" || name == "testdata" || name == "node_modules" {
				return fs.SkipDir
			}
		case strings.HasPrefix(name, "Caddyfile"):
			content, err := fs.ReadFile(repo, path)
			found[path] = string(content)
			return err
		case strings.HasSuffix(name, ".md"):
			content, err := fs.ReadFile(repo, path)
			page := string(content)
			for _, at := range caddyfileBlock.FindAllStringSubmatchIndex(page, -1) {
				found[fmt.Sprintf("%s:%d", path, strings.Count(page[:at[0]], "\n")+1)] = page[at[2]:at[3]]
			}
			return err
		}
		return nil
	})
	if err != nil || found["Caddyfile.example"] == "" {
		t.Fatalf("found %d Caddyfiles, but not the example: %v", len(found), err)
	}
	return found
}

func TestEveryDocumentedCaddyfileIsValid(t *testing.T) {
	t.Parallel()
	for position, caddyfile := range documentedCaddyfiles(t) {
		t.Run(position, func(t *testing.T) {
			// Validation connects to nothing, so these only have to parse.
			env := []string{"UPSTREAM=127.0.0.1:1"}
			if strings.Contains(caddyfile, "{env.REDIS_URL}") {
				env = append(env, "REDIS_URL=redis://127.0.0.1:1")
			}
			succeeds(t, testbed.ReserveCaddy(t, caddyBinary, caddyfile, env...), "validate")
		})
	}
}

func TestTheExampleGoesFromANewKeyToA429(t *testing.T) {
	t.Parallel()
	example := documentedCaddyfiles(t)["Caddyfile.example"]
	onBothStores(t, func(t *testing.T, r *rig) {
		var env []string
		if r.redis != nil {
			env = []string{"KEYGATE_STORE=" + patientRedis(""), "REDIS_URL=" + r.redis.URL()}
		}
		node := testbed.StartCaddy(t, caddyBinary, example, env...)
		refused(t, node.Get("/", ""), "missing_key")

		key := issue(node, "acme", "trial")
		res := node.Get("/", "", "X-API-Key: "+key)
		admittedWith(t, res, 5, 4)
		mentions(t, res.Body, "acme")
		for left := 3; left >= 0; left-- {
			admittedWith(t, node.Get("/", key), 5, left)
		}
		refused(t, node.Get("/", key), "tenant_limit")

		admittedWith(t, node.Get("/", issue(node, "globex", "team")), 1000, 999)

		if r.redis != nil {
			// As from a shell that lacks the variable.
			mentions(t, fmt.Sprint(node.TryReload(strings.ReplaceAll(example, "KEYGATE_STORE", "UNSET"))), "names no store")
			refused(t, node.Get("/", key), "tenant_limit")
			node.Reload(strings.ReplaceAll(example, "KEYGATE_STORE", "UNSET:embedded"))
			mentions(t, node.Log(), "names another store")
		}
	})
}
