package sim

import "slices"

// first returns the first element that matches, or nil.
func first[T any](all []*T, matches func(*T) bool) *T {
	if at := slices.IndexFunc(all, matches); at >= 0 {
		return all[at]
	}
	return nil
}

// remove deletes an element in place, and keeps the order of the others.
func remove[T comparable](all []T, element T) []T {
	return slices.DeleteFunc(all, func(other T) bool { return other == element })
}
