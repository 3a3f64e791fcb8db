package upstream

import (
	"net/http"
	"strings"
)

// challenge is a parsed WWW-Authenticate challenge.
type challenge struct {
	bearer                bool // else Basic
	realm, service, scope string
}

// parseChallenge returns the Bearer challenge, which also works for anonymous callers, or otherwise the Basic one. It
// returns nil if the registry offers neither.
func parseChallenge(header http.Header) *challenge {
	var basic *challenge
	for _, line := range header.Values("Www-Authenticate") {
		for _, offer := range parseOffers(line) {
			switch {
			case offer.scheme == "bearer" && offer.realm != "":
				return &challenge{bearer: true, realm: offer.realm, service: offer.service, scope: offer.scope}
			case offer.scheme == "basic":
				basic = &challenge{}
			}
		}
	}
	return basic
}

type offer struct{ scheme, realm, service, scope string }

// parseOffers reads one header line, which may hold several challenges: a word
// followed by "=" is a parameter, and any other word begins the next challenge.
func parseOffers(line string) []offer {
	var offers []offer
	for {
		line = strings.TrimLeft(line, ", \t")
		if line == "" {
			return offers
		}
		var word, value string
		word, line = cutAny(line, "=, \t")
		rest, isParameter := strings.CutPrefix(strings.TrimLeft(line, " \t"), "=")
		if !isParameter {
			offers = append(offers, offer{scheme: strings.ToLower(word)})
			continue
		}
		value, line = cutValue(strings.TrimLeft(rest, " \t"), ", \t")
		if len(offers) == 0 {
			continue
		}
		current := &offers[len(offers)-1]
		switch strings.ToLower(word) {
		case "realm":
			current.realm = value
		case "service":
			current.service = value
		case "scope":
			current.scope = value
		}
	}
}

// cutAny splits before the first of the delimiters.
func cutAny(s, delimiters string) (before, rest string) {
	if at := strings.IndexAny(s, delimiters); at >= 0 {
		return s[:at], s[at:]
	}
	return s, ""
}

// cutValue reads a quoted string, or else up to one of the delimiters.
func cutValue(s, delimiters string) (value, rest string) {
	if !strings.HasPrefix(s, `"`) {
		return cutAny(s, delimiters)
	}
	var unquoted strings.Builder
	for i := 1; i < len(s); i++ {
		if s[i] == '"' {
			return unquoted.String(), s[i+1:]
		}
		if s[i] == '\\' && i+1 < len(s) {
			i++
		}
		unquoted.WriteByte(s[i])
	}
	return unquoted.String(), ""
}
