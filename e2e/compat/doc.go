// Package compat compares the checkout with each release, and runs the two side by side.
// The tests that need an API server are in e2e/fleet. All are named TestCompat..., and make compat runs them.
package compat
