package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/repair"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// Trouble shorter than these is not reported.
	shortBlip   = 2 * time.Second
	networkBlip = 10 * time.Second
	maxExamples = 3
	// upstreamMemory ends the report of a failure that nobody has seen again.
	upstreamMemory = 5 * time.Minute
	// A rate limit is low when one part in lowRateLimit is left.
	lowRateLimit = 10
)

// Peers lists the roster.
func (s *Server) Peers() []api.Peer {
	var peers []api.Peer
	for _, m := range s.Inventory.Mesh.View().Members {
		peers = append(peers, api.Peer{
			Name: m.Name, Zone: m.Zone, State: string(m.State), Address: m.Address.String(), Platform: m.Platform,
			Capacity: m.Capacity, Room: m.Room, Durable: m.Durable, Since: m.Since,
		})
	}
	return peers
}

func (s *Server) status() api.Status {
	status := api.Status{Name: s.Inventory.Mesh.Name(), Version: s.Version, Ready: true, Health: api.HealthOK, Peers: s.Peers()}
	status.Problems = slices.Concat([]api.Problem{}, s.imageProblems(), s.peerProblems(), s.diskProblems(), s.upstreamProblems())
	if s.Problems != nil {
		status.Problems = append(status.Problems, s.Problems(status.Peers)...)
	}
	if status.Problems == nil {
		status.Problems = []api.Problem{}
	}
	for i := range status.Problems {
		status.Problems[i].Health = cmp.Or(status.Problems[i].Health, status.Problems[i].Code.Kind().Health)
	}
	slices.SortStableFunc(status.Problems, func(a, b api.Problem) int { return b.Health.Gravity() - a.Health.Gravity() })
	if len(status.Problems) > 0 {
		status.Health = status.Problems[0].Health
	}
	return status
}

// some names the first few of many.
func some(names []string) string {
	if len(names) <= maxExamples {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:maxExamples], ", "), len(names)-maxExamples)
}

type problems []api.Problem

// add reports a problem if anything has it.
func (p *problems) add(code api.Code, what string, names []string) {
	if len(names) > 0 {
		*p = append(*p, code.Problem(what+": "+some(names)))
	}
}

func (s *Server) imageProblems() (found problems) {
	var short, noRoom, pinnedNoRoom, lost, unwhole, perishable []string
	for _, f := range s.Repair.Findings(shortBlip) {
		name := shortName(f.ID)
		switch {
		case f.Condition == repair.Short:
			short = append(short, name)
		case f.Condition == repair.NoRoom && f.Pinned:
			pinnedNoRoom = append(pinnedNoRoom, name)
		case f.Condition == repair.NoRoom:
			noRoom = append(noRoom, name)
		case f.Condition == repair.Perishable:
			perishable = append(perishable, name)
		case f.Condition == repair.Lost:
			lost = append(lost, name)
		default:
			unwhole = append(unwhole, fmt.Sprintf("%s (%v)", name, f.Cause))
		}
	}
	found.add(api.CodeImageLost, "no live peer has a complete copy of", lost)
	found.add(api.CodeUnderReplicated, "fewer copies than wanted of", short)
	found.add(api.CodePinnedImagesDoNotFit, "no peer has room for the wanted copies of pinned", pinnedNoRoom)
	found.add(api.CodeNoRoom, "no peer has room for the wanted copies of", noRoom)
	found.add(api.CodeNoDurableCopy, "no durable peer has room for a copy of", perishable)
	found.add(api.CodeIncomplete, "still trying to fetch the rest of", unwhole)
	found.add(api.CodePlatformMissing, "kept without a platform that their registry or archive lacks", s.sparseImages())
	found.add(api.CodePinnedImageMissing, "pinned but never pulled", s.Inventory.Ledger.UnknownPins())
	return found
}

func shortName(id inventory.ID) string {
	return id.Repo + "@" + id.Digest.String()[:len("sha256:")+12]
}

func (s *Server) sparseImages() []string {
	var names []string
	for id, platforms := range s.Repair.MissingPlatforms() {
		names = append(names, fmt.Sprintf("%s (%s)", shortName(id), strings.Join(platforms, ", ")))
	}
	slices.Sort(names)
	return names
}

func (s *Server) peerProblems() (found problems) {
	network := s.Inventory.Mesh
	view := network.View()
	var dead, unreachable, incompatible []string
	for _, m := range view.Members {
		switch {
		case m.State == mesh.Dead:
			dead = append(dead, m.Name)
		case m.State == mesh.Incompatible:
			incompatible = append(incompatible, m.Name)
		case m.State == mesh.Suspect && time.Since(m.Since) > networkBlip:
			unreachable = append(unreachable, m.Name)
		}
	}
	self := view.Member(network.Name())
	ports := fmt.Sprintf("TCP and UDP %d and TCP %d to %d", self.Address.Port(), self.Address.Port()+1, self.BlobAddress.Port())
	found.add(api.CodePeerUnreachable, "gossip arrives, but calls on "+ports+" fail to", unreachable)
	found.add(api.CodePeerIncompatible, "running a release that shares no version of the peer protocol with this one", incompatible)
	found.add(api.CodePeerDown, "vanished", dead)
	alone := len(view.Live) == 1 && s.ExpectsPeers
	if alone && time.Since(s.started) > networkBlip {
		found = append(found, api.CodeAlone.Problem("this peer was told to join others and has met none that are running, on "+ports))
	}
	if trouble := network.Trouble(); trouble != nil {
		refused := api.CodePeerRefused.Problem(trouble.Error())
		if alone {
			refused.Health = api.CodeAlone.Kind().Health // it is why, so there is no blip to wait out
		}
		found = append(found, refused)
	}
	return found
}

func (s *Server) diskProblems() problems {
	if err := cmp.Or(s.Space.Trouble(), s.Inventory.Ledger.DiskFailure()); err != nil {
		return problems{api.CodeDiskFailing.Problem(err.Error())}
	}
	if s.Space.DiskShort() {
		return problems{api.CodeDiskLow.Problem("this peer takes no more copies, so as to leave --min-free of its disk free")}
	}
	return nil
}

func failsNow(standing origin.Standing) bool {
	return standing.Cause != "" && time.Since(standing.Asked) < upstreamMemory
}

func (s *Server) upstreamProblems() (found problems) {
	var failing, low []string
	for _, standing := range s.Origin.Standings() {
		if failsNow(standing) {
			failing = append(failing, fmt.Sprintf("%s (%s)", standing.Registry, standing.Cause))
		}
		if quota := standing.RateLimit; quota != nil && quota.Remaining <= quota.Limit/lowRateLimit {
			low = append(low, fmt.Sprintf("%s (%d left)", standing.Registry, quota.Remaining))
		}
	}
	found.add(api.CodeUpstreamFailing, "failed when last asked", failing)
	found.add(api.CodeRateLimitLow, "the rate limit is nearly spent at", low)
	return found
}
