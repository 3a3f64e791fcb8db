// Package page is the status page: static files that read the status port's JSON.
//
// The files contain no data about the mesh, so they need no authentication. They load nothing
// from other origins, and their Content-Security-Policy forbids turning a string into markup.
package page

import (
	"embed"
	"net/http"
	"path"
)

const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

//go:embed index.html assets
var files embed.FS

// Register adds the page's routes. A caller that may not read gets the same page with status 401, and the page asks for the token.
func Register(routes *http.ServeMux, mayRead func(*http.Request) bool) {
	routes.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) {
		status := http.StatusOK
		if !mayRead(r) {
			w.Header().Set("WWW-Authenticate", "Bearer")
			status = http.StatusUnauthorized
		}
		send(w, r, "index.html", status)
	})
	routes.HandleFunc("GET /assets/{name}", func(w http.ResponseWriter, r *http.Request) {
		send(w, r, "assets/"+r.PathValue("name"), http.StatusOK)
	})
}

func send(w http.ResponseWriter, r *http.Request, name string, status int) {
	content, err := files.ReadFile(name)
	if err != nil {
		http.NotFound(w, r)
		return
	}
	// Do not use the host's MIME table: if it has the wrong type for .js, browsers refuse to run the modules.
	types := map[string]string{".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
	header := w.Header()
	header.Set("Content-Type", types[path.Ext(name)]+"; charset=utf-8")
	header.Set("Content-Security-Policy", policy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("Cache-Control", "no-cache") // an upgrade changes all the files together
	w.WriteHeader(status)
	_, _ = w.Write(content) // an error means that the client has gone
}
