package pins

import (
	"net/http"
	"slices"
	"strings"
	"unicode"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/statusport"
)

const (
	maxOwnerLength = 255
	maxReplicas    = 100_000
)

func checkCount(count int) error {
	if count > maxPinsPerSet {
		return statusport.Errorf(http.StatusRequestEntityTooLarge,
			"%d pins is past the limit of %d for one owner; split them among owners", count, maxPinsPerSet)
	}
	return nil
}

// fromAPI validates an owner's pins, and returns them sorted and without repeats.
func fromAPI(owner string, requested []api.Pin) ([]record.Pin, error) {
	if owner == "" || len(owner) > maxOwnerLength || strings.ContainsFunc(owner, unicode.IsControl) {
		return nil, statusport.Errorf(http.StatusBadRequest,
			"a pin set needs an owner of 1 to %d printable characters, such as namespace/shop", maxOwnerLength)
	}
	if err := checkCount(len(requested)); err != nil {
		return nil, err
	}
	pins := make([]record.Pin, len(requested))
	for i, pin := range requested {
		image, err := statusport.ParseImage(pin.Image)
		if err != nil {
			return nil, err
		}
		if pin.Copies < api.AllPeers || pin.Copies > maxReplicas {
			return nil, statusport.Errorf(http.StatusBadRequest,
				"%d replicas of %s: give 1 to %d, 0 for the default, or %d for every peer", pin.Copies, image, maxReplicas, api.AllPeers)
		}
		pins[i] = record.Pin{Repo: image.Repository.String(), Tag: image.Tag, Digest: image.Digest, Replicas: pin.Copies}
		if pin.Copies == api.AllPeers {
			pins[i].Replicas = record.Everywhere
		}
	}
	slices.SortFunc(pins, record.Pin.Compare)
	return slices.Compact(pins), nil
}

func toAPI(set *record.PinSet) api.PinSet {
	converted := api.PinSet{Owner: set.Owner, Version: set.Version, Pins: make([]api.Pin, len(set.Pins))}
	for i, pin := range set.Pins {
		converted.Pins[i] = api.Pin{Image: pin.Name(), Copies: pin.Replicas}
		if pin.Replicas == record.Everywhere {
			converted.Pins[i].Copies = api.AllPeers
		}
	}
	return converted
}
