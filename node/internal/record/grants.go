package record

import (
	"cmp"
	"slices"
)

// maxGrants bounds one repository's grants, since every short-lived password leaves one. The oldest are dropped.
// All peers must use the same number, or their records would never agree.
const maxGrants = 1024

// Grants are the credentials that upstream has accepted for one repository.
type Grants struct {
	// All is newest first.
	All []Grant `cbor:"1,keyasint"`

	unknown unknownFields
}

// Grant is upstream's latest response to one credential.
type Grant struct {
	// CredentialHash is a slow hash of the credential, salted with the repository.
	CredentialHash string    `cbor:"1,keyasint"`
	Updated        Timestamp `cbor:"2,keyasint"`
	// Revoked is set when upstream has rejected the credential since it accepted it.
	Revoked bool `cbor:"3,keyasint,omitempty"`
	// NotFound are the tags and digests for which upstream answered this credential with 404. Some registries
	// hide what a credential may not read, so the grant is revoked if another credential then gets one of them.
	NotFound []string `cbor:"4,keyasint,omitempty"`
}

// Valid reports whether the credential may read the repository's private images in an outage.
func (g Grant) Valid() bool { return g.Updated != 0 && !g.Revoked }

// Of returns a credential's grant, which is not Valid if it has none. g may be nil.
func (g *Grants) Of(credentialHash string) Grant {
	if g != nil {
		for _, grant := range g.All {
			if grant.CredentialHash == credentialHash {
				return grant
			}
		}
	}
	return Grant{CredentialHash: credentialHash}
}

func (g Grant) id() string { return g.CredentialHash }

func (g Grant) compare(other Grant) int {
	return cmp.Or(cmp.Compare(g.Updated, other.Updated), cmp.Compare(g.CredentialHash, other.CredentialHash),
		compareBool(g.Revoked, other.Revoked), slices.Compare(g.NotFound, other.NotFound))
}

// Merge returns the newer of two grants of one credential.
func (g Grant) Merge(other Grant) Grant { return greater(g, other, Grant.compare) }

func (g *Grants) merge(other *Grants) *Grants {
	all := union(g.All, other.All, Grant.id, Grant.Merge)
	slices.SortFunc(all, func(a, b Grant) int { return b.compare(a) })
	return &Grants{All: all[:min(len(all), maxGrants)], unknown: g.unknown.merge(other.unknown)}
}
