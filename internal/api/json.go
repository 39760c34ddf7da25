package api

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"mime"
	"net/http"
	"net/url"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/caddy-keygate/keygate/internal/problem"
)

const (
	largestBody = 64 << 10
	defaultPage = 100
	largestPage = 1000
)

// readBody decodes a JSON object into a T. No body is the empty object.
func readBody[T any](c *call) (body T, err error) {
	// A field in the wrong place, such as ?grace=24h, must not pass as left out.
	if _, err := c.query(); err != nil {
		return body, err
	}
	text, err := io.ReadAll(http.MaxBytesReader(c.w, c.r.Body, largestBody))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return body, problem.New(http.StatusRequestEntityTooLarge, invalidRequest, fmt.Sprintf("a body can be at most %d bytes", largestBody))
	}
	if err != nil {
		return body, badRequest("the body could not be read: " + err.Error())
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return body, nil
	}
	// A page on another origin cannot send this type without the browser asking first.
	if kind, _, _ := mime.ParseMediaType(c.r.Header.Get("Content-Type")); kind != "application/json" && kind != "application/merge-patch+json" {
		return body, problem.New(http.StatusUnsupportedMediaType, invalidRequest, "send the body with Content-Type: application/json")
	}

	if !utf8.Valid(text) { // the decoder would mend it, and so make one tenant of two
		return body, badRequest("the body is not valid UTF-8")
	}

	// Decoding field by field is what lets every error name its field.
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(text, &fields); err != nil || fields == nil {
		if syntax, is := errors.AsType[*json.SyntaxError](err); is {
			return body, badRequest(fmt.Sprintf("the body is not valid JSON, at byte %d", syntax.Offset))
		}
		return body, badRequest("the body must be a JSON object")
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if !snakeCase.MatchString(name) { // the decoder would take "Tenant" for "tenant"
			return body, badRequest(unknownField(name))
		}
		if hasLoneSurrogate(fields[name]) { // the decoder would mend that too
			return body, badRequest(fmt.Sprintf("%.40s: it holds half of a UTF-16 surrogate pair", name))
		}
		one, _ := json.Marshal(map[string]json.RawMessage{name: fields[name]}) // it has just been parsed
		decoder := json.NewDecoder(bytes.NewReader(one))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&body); err != nil {
			return body, badRequest(fieldFault(name, err))
		}
	}
	return body, nil
}

var snakeCase = regexp.MustCompile(`^[a-z0-9_]+$`)

// escapes matches JSON's escapes in turn, and captures a surrogate that is in no pair.
var escapes = regexp.MustCompile(`(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f])|\\.`)

func hasLoneSurrogate(text []byte) bool {
	return slices.ContainsFunc(escapes.FindAllSubmatch(text, -1), func(match [][]byte) bool { return match[1] != nil })
}

func unknownField(name string) string { return fmt.Sprintf("unknown field %.40q", name) }

func fieldFault(name string, err error) string {
	if strings.HasPrefix(err.Error(), "json: unknown field") {
		return unknownField(name)
	}
	if _, is := errors.AsType[*time.ParseError](err); is || strings.HasPrefix(err.Error(), "Time.") {
		return name + ": give an RFC 3339 time, such as 2030-01-31T00:00:00Z"
	}
	if wrong, is := errors.AsType[*json.UnmarshalTypeError](err); is {
		switch kind := wrong.Type.Kind(); {
		case reflect.PointerTo(wrong.Type).Implements(reflect.TypeFor[fmt.Stringer]()) || kind == reflect.Struct || kind == reflect.Pointer:
			return name + `: give a string such as "24h"`
		case kind == reflect.Slice:
			return name + ": give a list of strings"
		case kind == reflect.Bool:
			return name + ": give true or false"
		case kind == reflect.String:
			return name + ": give a string"
		}
		return name + ": give a whole number"
	}
	return name + ": " + err.Error()
}

func reply[T any](c *call, status int, body T) error {
	c.w.Header().Set("Content-Type", "application/json")
	c.w.WriteHeader(status)
	_ = json.NewEncoder(c.w).Encode(body) // the client may be gone
	return nil
}

func (c *call) noContent() error {
	c.w.WriteHeader(http.StatusNoContent)
	return nil
}

// query returns the query string. It refuses unknown names and an empty tenant,
// since a misspelling or an unset variable would silently widen the answer.
func (c *call) query(names ...string) (url.Values, error) {
	values, err := url.ParseQuery(c.r.URL.RawQuery)
	if err != nil {
		return nil, badRequest("the query string does not parse: percent-encode its values")
	}
	for name, given := range values {
		if !slices.Contains(names, name) {
			return nil, badRequest(fmt.Sprintf("unknown query parameter %.40q: this call takes %s", name, cmp.Or(strings.Join(names, ", "), "none")))
		}
		if len(given) > 1 {
			return nil, badRequest(name + ": give it once")
		}
		if name == "tenant" && given[0] == "" && c.access() == adminScope {
			return nil, badRequest("tenant: it is empty; name one, or leave the parameter out")
		}
	}
	return values, nil
}

// Page is a part of a list. Next is the cursor of the following page, or "".
type Page[T any] struct {
	Items []T    `json:"items"`
	Next  string `json:"next"`
}

var errCursor = badRequest("cursor: give the `next` of the page before")

// pageQuery is query for a list, and also returns the page's size.
func (c *call) pageQuery(names ...string) (values url.Values, size int, err error) {
	if values, err = c.query(append(names, "cursor", "limit")...); err != nil || !values.Has("limit") {
		return values, defaultPage, err
	}
	if size, err = strconv.Atoi(values.Get("limit")); err != nil || size < 1 || size > largestPage {
		return nil, 0, badRequest(fmt.Sprintf("limit: give a page size from 1 to %d", largestPage))
	}
	return values, size, nil
}

// firstPage takes a page from items, each of which comes with its cursor.
func firstPage[T any](items iter.Seq2[string, T], size int) Page[T] {
	page, last := Page[T]{Items: []T{}}, ""
	for cursor, item := range items {
		if len(page.Items) == size {
			page.Next = last
			break
		}
		page.Items, last = append(page.Items, item), cursor
	}
	return page
}
