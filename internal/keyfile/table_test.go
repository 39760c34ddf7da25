package keyfile

import (
	"fmt"
	"strings"
	"testing"
)

func TestARuleUnderTheHeaderIsNoKey(t *testing.T) {
	for _, text := range []string{
		"key,tenant\n--------------------,------\nK1,acme\n",
		"| key | tenant |\n|:-------------------|-------:|\n| K1 | acme |\n",
		" key | tenant\n--------------------+--------\n K1 | acme\n",
		"key\ttenant\n====================\t======\nK1\tacme\n",
	} {
		if keys := keysOf(t, text); len(keys) != 1 {
			t.Errorf("%q gave %d keys", text, len(keys))
		}
	}
}

func TestARowThatIsCommentedOutNeverBecomesAKey(t *testing.T) {
	for _, text := range []string{
		"key,tenant\n# K1,acme\n", "tenant,key\n# acme,K1\n", "tenant,key\n// acme,K1\n", "id,key,tenant\n# 7,K1,acme\n",
		"key,tenant\n# keys of the old gateway, by customer\n",
	} {
		wantFault(t, text, "line 2: the row looks commented out")
	}
	// A key or a tenant can start with a mark.
	if notes := fmt.Sprint(read(t, "tenant,key\n#acme,K1\n").Notes); !strings.Contains(notes, "not as comments") {
		t.Errorf("the notes are %s", notes)
	}
}

func TestAnUnquotedSeparatorIsNotHiddenByAnEmptyLastCell(t *testing.T) {
	for _, text := range []string{"key,tenant,limit,name\nK1,acme,1,500,\n", "key,tenant,name\nK1,Acme, Inc,\nK2,globex,,\n"} {
		if in := read(t, text); in.Err() != nil || len(in.Notes) != 1 || !strings.Contains(fmt.Sprint(in.Notes), "more cells than the header, first on line 2") {
			t.Errorf("%q gave %q and the notes %q", text, faultsOf(in), in.Notes)
		}
	}
}
