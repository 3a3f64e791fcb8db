//go:build e2e

package page

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
)

// foreignName leads to loopback, where a peer asks a caller who uses it for the token, as it does one from afar.
const foreignName = "peer.example"

type tab struct {
	testing.TB
	ctx context.Context
}

// open starts Chromium. The test fails if the page throws, or breaks its own policy.
func open(t testing.TB, url string) tab {
	t.Helper()
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.NoSandbox, chromedp.DisableGPU,
		chromedp.Flag("no-proxy-server", true), chromedp.Flag("hide-scrollbars", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("host-resolver-rules", "MAP "+foreignName+" 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
	ctx, giveUp := context.WithTimeout(context.Background(), 20*time.Minute)
	ctx, quit := chromedp.NewExecAllocator(ctx, options...)
	ctx, closeTab := chromedp.NewContext(ctx)
	var listening sync.WaitGroup
	t.Cleanup(func() { closeTab(); quit(); giveUp(); listening.Wait() })
	console := chromedp.Console(ctx)
	listening.Go(func() {
		for message, err := range console {
			if err == nil && message.Source == "network" { // some tests are about failed requests
				t.Logf("%s: %s", message.URL, message.Text)
			} else if err == nil && (message.IsException() || message.Type == chromedp.ConsoleError) {
				t.Errorf("the browser says %s, at %s:%d", message, message.URL, message.Line+1)
			}
		}
	})
	b := tab{t, ctx}
	b.resize(1360)
	b.prefer("light")
	b.do(chromedp.Navigate(url))
	return b
}

func (b tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, waitTimeout)
	defer cancel()
	require.NoError(b, chromedp.Do(ctx, steps...))
}

// resize returns after the next frame, before which the page's scripts have not seen the new size.
func (b tab) resize(width int64) {
	b.Helper()
	b.do(chromedp.EmulateViewport(width, 800))
	eval[bool](b, `requestAnimationFrame(() => { window.drawn = true }), window.drawn = false`)
	require.Eventually(b, func() bool { return eval[bool](b, `window.drawn`) }, 30*time.Second, 10*time.Millisecond)
}

func (b tab) prefer(scheme string) {
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}, {Name: "prefers-reduced-motion", Value: "reduce"}},
	})
	require.NoError(b, err)
}

func (b tab) press(keys string) { b.Helper(); b.do(chromedp.KeyEvent(keys)) }

// pressSlash sends the key as one event, as a keyboard does. With press its character would arrive even if the page took the key.
func (b tab) pressSlash() {
	_, err := chromedp.Call(b.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: "keyDown", Key: "/", Text: "/"})
	require.NoError(b, err)
}

func (b tab) click(selector string) { b.Helper(); b.do(chromedp.Click(chromedp.CSS(selector))) }

func eval[T any](b tab, script string, args ...any) T {
	b.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](fmt.Sprintf(script, args...), chromedp.EvalAwaitPromise))
	require.NoError(b, err)
	return value
}

// texts returns what a reader sees in each match.
func (b tab) texts(selector string) []string {
	b.Helper()
	return eval[[]string](b, `[...document.querySelectorAll(%q)].filter(e => e.checkVisibility()).map(e => e.innerText.replace(/\s+/g, ' ').trim())`, selector)
}

// await waits until what matches shows all the phrases.
func (b tab) await(selector string, phrases ...string) {
	b.Helper()
	require.NoError(b, poll.Until(b.ctx, waitTimeout, func(context.Context) error {
		shown := strings.Join(b.texts(selector), "\n")
		for _, phrase := range phrases {
			if !strings.Contains(shown, phrase) {
				return fmt.Errorf("%s shows %q, without %q", selector, shown, phrase)
			}
		}
		return nil
	}))
}

// tabTo presses Tab until the focus is on a match.
func (b tab) tabTo(selector string) {
	b.Helper()
	for range 60 {
		b.press("\t")
		if eval[bool](b, `document.activeElement.matches(%q)`, selector) {
			return
		}
	}
	b.Fatalf("Tab does not reach %s", selector)
}

// faintTexts lists the texts with less than the 4.5:1 of WCAG AA against the nearest plain background.
const faintTexts = `(() => {
	const pen = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
	const light = colour => {
		pen.fillStyle = colour;
		pen.fillRect(0, 0, 1, 1);
		const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => v <= 10 ? v / 3295 : ((v / 255 + 0.055) / 1.055) ** 2.4);
		return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
	};
	const behind = e => getComputedStyle(e).backgroundColor === 'rgba(0, 0, 0, 0)' ? behind(e.parentElement) : getComputedStyle(e).backgroundColor;
	return [...document.body.querySelectorAll('*')].filter(e => e.checkVisibility() && e.firstChild instanceof Text && e.firstChild.data.trim()).filter(e => {
		const ratio = light(getComputedStyle(e).color) / light(behind(e));
		return Math.max(ratio, 1 / ratio) < 4.5;
	}).map(e => e.firstChild.data);
})()`

// inspect checks the present state on a narrow dark screen and a wide light one.
func (b tab) inspect(state string) {
	b.Helper()
	for _, screen := range []struct {
		scheme string
		width  int64
	}{{"dark", 360}, {"light", 1360}} {
		b.prefer(screen.scheme)
		b.resize(screen.width)
		assert.Equal(b, screen.width, eval[int64](b, `document.documentElement.scrollWidth`), "%s scrolls sideways", state)
		assert.Empty(b, eval[[]string](b, faintTexts), "%s, %s", state, screen.scheme)
		b.photograph(state + "-" + screen.scheme)
	}
}

func (b tab) photograph(name string) {
	b.Helper()
	if directory := os.Getenv("E2E_SCREENSHOTS"); directory != "" {
		picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
		require.NoError(b, err)
		require.NoError(b, os.WriteFile(filepath.Join(directory, name+".png"), picture, 0o600))
	}
}
