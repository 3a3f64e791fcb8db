//go:build e2e

package page

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/api"
)

func TestThePageFollowsAnOutage(t *testing.T) {
	t.Parallel()
	const app, nginx, ledger = ours + "/shop/app:v1", hub + "/library/nginx:1.27", ours + "/billing/ledger:v7"
	s := start(t, 3)
	b := open(t, pageOf(s.Peers[0]))
	b.await("#answer", "Nothing is cached yet")
	b.await("#board", "3 of 3", "eu-1c", "0 B of 25", "No image yet", "Nothing is being downloaded", "No registry has been asked",
		"No pull in this time")
	b.inspect("empty")

	s.up.SetRateLimit(hub, 76, 100)
	gate := s.up.At[ours].Hold(s.push(app, 8*mib).Layers[0], 4*mib)
	defer gate.Release()
	pulled := make(chan error, 1)
	go func() { pulled <- s.tryPull(s.Peers[1], app) }()
	b.await("#transfers", ours+"/shop/app", "registry → n1", "MiB of 8.0 MiB")
	b.await("#risk", "A download from its repository is under way")
	gate.Release()
	require.NoError(t, <-pulled)
	s.push(nginx, 2*mib)
	s.pin("shop", 3, app, nginx)
	for _, peer := range s.Peers {
		s.pull(peer, nginx)
	}
	b.await("#summary", "Workloads in shop can still start", "Every image has its replicas", "2 of 2")
	b.await("#upstreams", hub+" answering", "76 left of 100 per 6 h")
	b.await("#traffic .total", "4.0 MiB", "of 14 MiB served")
	b.await("#health", "Mesh ok")
	assert.Empty(t, b.texts("#risk, #problems"))
	assert.Equal(t, []string{"eu-1a", "eu-1b", "eu-1c"}, b.texts(".zone h3"))
	b.inspect("healthy")

	s.up.At[ours].Fail(http.StatusServiceUnavailable)
	s.pull(s.Peers[0], app)
	s.pin("billing", 3, ledger)
	s.Peers[2].Kill()
	b.await("#summary", "Some workloads in billing cannot start", "Those in 1 other namespace can")
	b.await("#risk", "Not cached "+ledger, "used by billing")
	b.await("#upstreams", ours+" failing")
	b.await("#peers", "n2 down")
	b.await("#problems", string(api.CodePeerDown), api.CodePeerDown.Kind().Cure, string(api.CodeUpstreamFailing))
	assert.Equal(t, []string{"n0", "n1"},
		eval[[]string](b, `[...document.querySelectorAll('tr.image:last-child [data-state=held]')].map(e => e.title)`))
	b.inspect("outage")

	b.click(`#namespaces [data-value="namespace/billing"]`)
	assert.Equal(t, []string{ledger}, b.texts(".disclose"))
	b.click(".filter")
	assert.Len(t, b.texts(".disclose"), 3)
	assert.Empty(t, eval[[]string](b,
		`performance.getEntriesByType('resource').map(r => r.name).filter(url => !url.startsWith(location.origin))`))
}

func TestAnImageWhoseHolderDiedCannotStart(t *testing.T) {
	t.Parallel()
	const app = ours + "/shop/app:v1"
	s := prepare(t, 2)
	s.Peers[0].Flags = append(s.Peers[0].Flags, "--max-size", "4MiB") // too small for a replica
	require.NoError(t, s.Start(t.Context()))
	s.push(app, 6*mib)
	s.pin("shop", 2, app)
	s.pull(s.Peers[1], app)
	b := open(t, pageOf(s.Peers[0]))
	b.await("#answer", "Workloads in shop can still start")
	b.await("#risk", "1 of 2 "+app, "Can start from its last replica")
	b.await("#problems", string(api.CodePinnedImagesDoNotFit))
	assert.Empty(t, b.texts("#peers .badge"), "an image's problem is not its holder's")
	s.Peers[1].Kill()
	b.await("#answer", "Some workloads in shop cannot start")
	b.await("#risk", "No replica "+app)
}

func TestTheListWorksByKeyboard(t *testing.T) {
	t.Parallel()
	s := start(t, 1)
	name := func(i int) string { return fmt.Sprintf("%s/team/app:v%d", ours, i) }
	for i := 1; i <= 25; i++ {
		s.push(name(i), int64(i)*10*kib)
		s.pull(s.Peers[0], name(i))
	}
	b := open(t, pageOf(s.Peers[0]))
	b.await("#answer", "All 25 cached images can still be pulled")
	assert.Equal(t, []string{name(1), name(2)}, b.texts(".disclose")[:2], "numbers sort as numbers")

	b.tabTo("#theme")
	b.press("\r\r")
	assert.Equal(t, "rgb(13, 16, 22)", eval[string](b, `getComputedStyle(document.body).backgroundColor`))

	b.tabTo("th.size button")
	b.press("\r")
	assert.Equal(t, name(25), b.texts(".disclose")[0])
	b.tabTo(".pager button:last-child")
	b.press("\r\r")
	assert.Equal(t, []string{name(5), name(4), name(3), name(2), name(1)}, b.texts(".disclose"))

	b.pressSlash()
	b.press("localhost:7439/" + ours + " APP:v2")
	b.await("#image-count", "7 of 25 images")
	b.tabTo(".disclose")
	b.press(" ")
	b.await(".details", name(25), "Held by n0", "every pod")
	s.push(hub+"/other:v1", kib)
	s.pull(s.Peers[0], hub+"/other:v1")
	b.await("#image-count", "7 of 26 images")
	assert.Equal(t, name(25), eval[string](b, `document.activeElement.innerText`), "a refresh keeps the focus")
	b.photograph("list-dark")

	b.do(chromedp.Reload())
	b.await("#image-count", "7 of 26 images")
	assert.Equal(t, name(25), b.texts(".disclose")[0], "the address keeps the search and the order")
	b.pressSlash()
	b.press("nothing")
	b.await("#image-list", "No image matches")
}

func TestHostileNamesStayText(t *testing.T) {
	t.Parallel()
	const (
		peer      = "<img&src=x&onerror=alert(1)>"
		zone      = "__proto__"
		namespace = `"><script>alert(1)</script>`
	)
	long := ours + "/" + strings.Repeat("long", 50) + ":" + strings.Repeat("tag", 40)
	s := prepare(t, 1)
	s.Peers[0].Flags = append(s.Peers[0].Flags, "--name", peer, "--zone", zone)
	require.NoError(t, s.Peers[0].Start(t.Context()))
	s.push(long, kib)
	s.pull(s.Peers[0], long)
	s.pin(namespace, 1, long, hub+"/absent:v1")
	s.pin("mirror\u202Ederorrim"+strings.Repeat("w", 200), 1, long)

	b := open(t, pageOf(s.Peers[0]))
	b.await("#answer", "Some workloads in "+namespace+" cannot start")
	b.await("#peers", peer, zone)
	b.await("#namespaces", "mirror\uFFFDderorrim")
	b.click(`#peers [data-action=peer]`)
	b.click(".disclose")
	b.await("#images", "Held by "+peer, long)
	assert.Zero(t, eval[int](b, `document.querySelectorAll('main img, main script').length`))
	assert.Contains(t, eval[string](b, `fetch('.').then(r => r.headers.get('Content-Security-Policy'))`),
		"default-src 'none'; script-src 'self';")
	b.inspect("hostile")
}

func TestACallerFromAfarNeedsTheTokenAndSeesWhenThePeerIsGone(t *testing.T) {
	t.Parallel()
	peer := start(t, 1).Peers[0]
	b := open(t, strings.Replace(pageOf(peer), "127.0.0.1", foreignName, 1))
	b.await("#login", "This peer needs its token")
	assert.Empty(t, b.texts("#board"))
	b.press("two words\r")
	b.await("#refusal", "That is not a token")
	b.press("guess\r")
	b.await("#refusal", "does not accept that token")
	b.inspect("token")

	token, err := peer.Command(t.Context(), "token")
	require.NoError(t, err)
	b.press(" " + strings.TrimSpace(token) + " \r")
	b.await("#answer", "Nothing is cached yet")
	b.do(chromedp.Reload())
	b.await("#answer", "Nothing is cached yet")
	assert.NotContains(t, eval[string](b, `location.href + document.cookie + JSON.stringify(localStorage)`), strings.TrimSpace(token))

	peer.Kill()
	b.await("#trouble", "Cannot read "+foreignName, "may be out of date")
	b.await(".top", "Health unknown", "Updated")
	b.inspect("stale")
	require.NoError(t, peer.Start(t.Context()))
	b.await(".top", "Mesh ok", "Live")
	assert.Empty(t, b.texts(".banner"))

	b.click("#forget")
	b.do(chromedp.Reload())
	b.await("#login", "This peer needs its token")
}
