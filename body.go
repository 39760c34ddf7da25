package keygate

import (
	"io"
	"maps"
	"net/http"
	"sync/atomic"
)

// upload is a request's body. It notes if the client broke it, which the proxy answers with a 502.
type upload struct {
	io.ReadCloser
	closed, broken atomic.Bool
}

func (u *upload) Read(buffer []byte) (int, error) {
	n, err := u.ReadCloser.Read(buffer)
	// The proxy closes the body when the upstream fails, and that fails a read too.
	if err != nil && err != io.EOF && !u.closed.Load() {
		u.broken.Store(true)
	}
	return n, err
}

func (u *upload) Close() error {
	u.closed.Store(true)
	return u.ReadCloser.Close()
}

// stripTrailers removes trailers from a request as its body ends: until then, whoever
// reads the body may be writing them. Handlers see none unless some were announced.
func stripTrailers(r *http.Request, unwanted func(field string) bool) {
	if len(r.Trailer) > 0 {
		r.Body = &trailerFilter{r.Body, r.Trailer, unwanted}
	}
}

type trailerFilter struct {
	io.ReadCloser
	trailer  http.Header
	unwanted func(field string) bool
}

func (f *trailerFilter) Read(buffer []byte) (int, error) {
	n, err := f.ReadCloser.Read(buffer)
	if err == io.EOF {
		maps.DeleteFunc(f.trailer, func(field string, _ []string) bool { return f.unwanted(field) })
	}
	return n, err
}
