package record

import (
	"cmp"
	"slices"
)

// maxGrants bounds one repository's grants, since short-lived passwords leave one each. The oldest go first.
const maxGrants = 1024

// Grants are the logins that upstream has accepted for one repository.
type Grants struct {
	All []Grant `cbor:"1,keyasint"`

	unknown unknownFields
}

// Grant is the last word on one login.
type Grant struct {
	// Login is a slow hash of the credential, salted with the repository.
	Login string `cbor:"1,keyasint"`
	Stamp Stamp  `cbor:"2,keyasint"`
	// Withdrawn is set when upstream has refused the login since.
	Withdrawn bool `cbor:"3,keyasint,omitempty"`
	// Missed are the tags and digests that upstream told this login it does not have.
	// If another login then gets one, that was a refusal in disguise.
	Missed []string `cbor:"4,keyasint,omitempty"`
}

// Valid reports whether the login may read the repository's private images in an outage.
func (g Grant) Valid() bool { return g.Stamp != 0 && !g.Withdrawn }

// Of returns a login's grant, which is not Valid if it has none. g may be nil.
func (g *Grants) Of(login string) Grant {
	if g != nil {
		for _, grant := range g.All {
			if grant.Login == login {
				return grant
			}
		}
	}
	return Grant{Login: login}
}

func (g Grant) compare(o Grant) int {
	return cmp.Or(cmp.Compare(g.Stamp, o.Stamp), cmp.Compare(g.Login, o.Login), compareBool(g.Withdrawn, o.Withdrawn), slices.Compare(g.Missed, o.Missed))
}

func (g *Grants) merge(o *Grants) *Grants {
	all := union(g.All, o.All, func(g Grant) string { return g.Login }, func(a, b Grant) Grant { return greater(a, b, Grant.compare) })
	slices.SortFunc(all, func(a, b Grant) int { return b.compare(a) })
	return &Grants{All: all[:min(len(all), maxGrants)], unknown: g.unknown.merge(o.unknown)}
}
