// Package pacing holds the timeouts and concurrency limits of downloads, which peers and the simulator share. It does no I/O.
package pacing

import "time"

const (
	// FirstReportAfter is how long a download that has a source waits before its first report to the
	// coordinator. It is also the shortest time between two reports.
	FirstReportAfter = 250 * time.Millisecond
	// AskAfter is how long a child waits for bytes before it asks its parent whether the parent is also waiting.
	AskAfter = 300 * time.Millisecond
	// StarvedFor is how long a child stays with a parent that is itself waiting for bytes.
	StarvedFor = time.Minute
	// GiveUpAfter is how long a download goes on looking for a source without getting a byte.
	GiveUpAfter = 2 * time.Minute
	// SearchAfter is how long a download waits for upstream to respond before it also searches the entire mesh.
	SearchAfter = time.Second
	// MaxSearches limits how many such searches a download makes without receiving a byte.
	MaxSearches = 2
	// MaxHints bounds the holders that a report names.
	MaxHints = 16

	// LayersAtOnce is how many of an image's layers are downloaded at a time. More downloads would share
	// the same links, and arrive in pieces so small that the CPU cost per piece would dominate.
	LayersAtOnce = 6

	// CopiesAtOnce is how many replicas a peer fetches in the background at a time.
	CopiesAtOnce = 6
	// UrgentCopies more are for images that have at most one replica, which must not wait for those.
	UrgentCopies = 2
	// BlobsAtOnce is how many blobs of each of those replicas it fetches at a time.
	BlobsAtOnce = 2

	yieldFactor = 32
	minYielded  = 64 << 10
)

// Yielded returns the reduced rate limit that applies to background traffic while pulls, or the repair of a last replica, are transferring.
func Yielded(bytesPerSecond int64) int64 {
	return min(bytesPerSecond, max(bytesPerSecond/yieldFactor, minYielded))
}

// ShareOfLink returns the rate limit of background traffic on a link of the given speed. The rest is for the node's workloads.
func ShareOfLink(bytesPerSecond int64) int64 { return bytesPerSecond / 2 }
