// Package api has the wire types of a peer's status port, and a client for it.
package api

import "time"

// Health is a peer's verdict.
type Health string

// The verdicts, best first.
const (
	HealthOK       Health = "ok"
	HealthDegraded Health = "degraded"
	HealthFailing  Health = "failing"
)

// Status is one peer's view, served at GET /status.
type Status struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	// Ready means that the pull endpoint serves. It never waits for other peers.
	Ready    bool      `json:"ready"`
	Health   Health    `json:"health"`
	Peers    []Peer    `json:"peers"`
	Problems []Problem `json:"problems"`
}

// Peer is a member of the mesh.
type Peer struct {
	Name string `json:"name"`
	Zone string `json:"zone"`
	// State is alive, suspect, draining, dead, left or incompatible.
	State    string `json:"state"`
	Address  string `json:"address"`
	Platform string `json:"platform"`
	// Capacity is the cap on its data folder, and Room what it could still
	// take without giving up a wanted copy, both in bytes.
	Capacity int64 `json:"capacity"`
	Room     int64 `json:"room"`
	// Durable marks the peers of which one keeps a copy of every image.
	Durable bool `json:"durable,omitempty"`
	// Since is when it entered this state.
	Since time.Time `json:"since"`
}

// Images is what the whole mesh has, served at GET /status/images.
type Images struct {
	Images []Image `json:"images"`
	// Silent names the live peers that did not answer, whose copies are not counted.
	Silent []string `json:"silent,omitempty"`
	// Missing are the pinned images of which no peer has any part.
	Missing []MissingImage `json:"missing,omitempty"`
}

// MissingImage is a pin that nothing in the mesh satisfies.
type MissingImage struct {
	Name     string   `json:"name"`
	PinnedBy []string `json:"pinnedBy"`
}

// Image is one name of a cached image. A digest with two tags has two rows.
type Image struct {
	// Name is repository:tag while the tag points at this digest, else repository@digest.
	Name   string `json:"name"`
	Digest string `json:"digest"`
	// Holders are the live peers with a complete copy.
	Holders []string `json:"holders"`
	// Wanted is the number of copies asked for. A mesh with fewer peers keeps one on each.
	Wanted int   `json:"wanted"`
	Size   int64 `json:"size"`
	Pinned bool  `json:"pinned"`
	// PinnedBy names the owners of its pins.
	PinnedBy []string `json:"pinnedBy,omitempty"`
	// MissingPlatforms are the mesh's platforms that the index lists and its registry or archive lacks.
	// The copies are complete without them.
	MissingPlatforms []string `json:"missingPlatforms,omitempty"`
	// Manifests are the digests that an index lists. A pin on one of them pins this image.
	Manifests    []string  `json:"manifests,omitempty"`
	Private      bool      `json:"private"`
	GoneUpstream bool      `json:"goneUpstream"`
	LastUsed     time.Time `json:"lastUsed"`
	// ExpiresAt is absent for a pinned image.
	ExpiresAt time.Time `json:"expiresAt,omitzero"`
}

// AllPeers as a number of copies means one on every peer.
const AllPeers = -1

// Pin asks the mesh to keep an image.
type Pin struct {
	// Image is an upstream name. With a digest it pins that digest; with only
	// a tag it pins whatever the mesh resolves the tag to.
	Image string `json:"image"`
	// Copies is a number from 1, AllPeers, or 0 for the mesh's default.
	Copies int `json:"copies"`
}

// PinSet is all the pins of one owner. It is replaced whole.
type PinSet struct {
	// Owner is, by convention, "namespace/NAME" or "cli".
	Owner string `json:"owner"`
	// Version is set by the mesh, and ignored in a request.
	Version uint64 `json:"version"`
	Pins    []Pin  `json:"pins"`
}

// PinChange edits one owner's set in place of replacing it. Remove is applied first.
type PinChange struct {
	Owner string `json:"owner"`
	// Add replaces any pin of the owner's on the same name.
	Add []Pin `json:"add,omitempty"`
	// Remove names images. If the owner has not pinned one of them, nothing changes.
	Remove []string `json:"remove,omitempty"`
}

// PinSets is served at GET /v1/pins. It leaves out owners that have no pins.
type PinSets struct {
	Sets []PinSet `json:"sets"`
}

// FetchRequest asks one peer to bring an image into the mesh.
type FetchRequest struct {
	Image string `json:"image"`
	// Username and Password are lent for this fetch. If upstream accepts them,
	// the mesh records a grant for that login.
	Username string `json:"username,omitempty"`
	Password string `json:"password,omitempty"`
}

// FetchResult says what was fetched. The mesh has a complete copy by then, and
// makes the others in the background.
type FetchResult struct {
	Digest string `json:"digest"`
	// Unconfirmed means that the mesh answered in upstream's place, so a tag may have moved on.
	Unconfirmed bool `json:"unconfirmed,omitempty"`
}

// DrainRequest starts or stops the draining of one peer.
type DrainRequest struct {
	Draining bool `json:"draining"`
}

// DrainResult is the state of a drain.
type DrainResult struct {
	// Remaining counts the images that still depend on this peer's copy.
	Remaining int `json:"remaining"`
}

// EvictRequest removes an image from the whole mesh.
type EvictRequest struct {
	Image string `json:"image"`
}

// EvictResult lists the digests that were removed.
type EvictResult struct {
	Digests []string `json:"digests"`
}

// Error is the body of every refusal on the status port.
type Error struct {
	Status  int    `json:"-"`
	Message string `json:"error"`
}

func (e *Error) Error() string { return e.Message }
