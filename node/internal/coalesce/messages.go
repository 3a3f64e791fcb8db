package coalesce

import (
	"crypto/sha256"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

// subject is the hash of a Question without its credential.
type subject [sha256.Size]byte

type joinRequest struct {
	Subject        subject `cbor:"1,keyasint"`
	CredentialHash string  `cbor:"2,keyasint,omitempty"`
	// Unhashed is set by a caller that has a credential and has yet to hash it, which would delay a lone pull for nothing.
	Unhashed bool `cbor:"3,keyasint,omitempty"`
}

// joinReply is empty if the caller is to ask upstream for itself alone.
type joinReply struct {
	// Answer is for a caller that has waited.
	Answer *answer `cbor:"1,keyasint,omitempty"`
	// Batch makes the caller a leader, which asks upstream now and reports under this number.
	Batch      uint64 `cbor:"2,keyasint,omitempty"`
	HasWaiters bool   `cbor:"3,keyasint,omitempty"`
	// NeedsHash tells an Unhashed caller that it is not alone, and should join again with its hash.
	NeedsHash bool `cbor:"4,keyasint,omitempty"`
	// Full means that this coordinator takes no more callers for now.
	Full bool `cbor:"5,keyasint,omitempty"`
}

type report struct {
	Batch uint64 `cbor:"1,keyasint"`
	// Answer is nil if the leader has none to share.
	Answer *answer `cbor:"2,keyasint,omitempty"`
}

// answer is the manifest that upstream named.
type answer struct {
	Digest    digest.Digest `cbor:"1,keyasint"`
	Size      int64         `cbor:"2,keyasint"`
	MediaType string        `cbor:"3,keyasint"`
}

func (a *answer) resolved() upstream.Resolved {
	return upstream.Resolved{Digest: a.Digest, Size: a.Size, MediaType: a.MediaType}
}

// validFor applies the checks that a response from upstream would have to pass.
func (a *answer) validFor(reference string) bool {
	_, err := ref.ParseDigest(a.Digest.String())
	isTag := !strings.Contains(reference, ":")
	return err == nil && (isTag || reference == a.Digest.String()) && a.Size > 0 && a.Size <= manifest.MaxSize
}
