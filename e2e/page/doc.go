// Package page tests the status page in Chromium, against real peers.
//
// With E2E_SCREENSHOTS=DIRECTORY the tests leave there a picture of each state.
package page
