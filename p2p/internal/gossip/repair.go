package gossip

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"
	"golang.org/x/time/rate"
)

// Gossip can lose news, and memberlist makes up for that by exchanging whole member lists at intervals. Among 5,000 members a list
// is a megabyte. So those exchanges are rare, and each ack carries a checksum of its sender's list, which shows when one is needed.
const (
	// basePushPullInterval is for a small mesh. memberlist scales it as PushPullInterval does.
	basePushPullInterval = time.Minute
	// repairAfter is how long a peer goes without an ack that agrees with its list before it exchanges lists. News spreads faster.
	repairAfter = 5 * time.Second
	// After a burst of exchangeBurst, a peer starts an exchange only once in exchangePerMember
	// for each member, or in minExchangeInterval. So the bytes that it spends on them in a second do not grow with the mesh.
	exchangeBurst       = 8
	exchangePerMember   = 20 * time.Millisecond
	minExchangeInterval = 10 * time.Second
)

// PushPullInterval is how often an idle peer starts an exchange of member lists, in a mesh of that many members.
func PushPullInterval(members int) time.Duration {
	doublings := bits.Len(uint(max(members-1, 0) / smallMesh))
	return time.Duration(1+doublings) * basePushPullInterval
}

// agreement is what the acks of probes have said of this peer's member list.
type agreement struct {
	mu sync.Mutex
	// at is when an ack last agreed, or lists were last exchanged.
	at time.Time
	// differing is the last member to disagree since then, if any has.
	differing netip.AddrPort
}

func (a *agreement) record(agrees bool, from netip.AddrPort) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if agrees {
		a.at = time.Now()
		a.differing = netip.AddrPort{}
	} else {
		a.differing = from
	}
}

func (a *agreement) last() (at time.Time, differing netip.AddrPort) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.at, a.differing
}

func (d delegate) AckPayload() []byte {
	return binary.BigEndian.AppendUint64(nil, d.node.cfg.Members.Checksum())
}

// NotifyPingComplete takes an ack without a checksum for agreement. It is from the first release, which starts frequent exchanges itself.
func (d delegate) NotifyPingComplete(other *memberlist.Node, _ time.Duration, payload []byte) {
	agrees := len(payload) < 8 || binary.BigEndian.Uint64(payload) == d.node.cfg.Members.Checksum()
	d.node.agreement.record(agrees, addressOf(other))
}

// mayExchange reports whether the limit on exchanges allows one now. It does not count one.
func (n *Node) mayExchange() bool {
	n.exchanges.SetLimit(rate.Every(max(minExchangeInterval, time.Duration(n.cfg.Members.Size())*exchangePerMember)))
	return n.exchanges.Tokens() >= 1
}

// repairList exchanges lists with a member if no ack has agreed for a while. That includes having had no ack, as when UDP is blocked.
func (n *Node) repairList() {
	agreedAt, partner := n.agreement.last()
	if time.Since(agreedAt) < repairAfter || !n.mayExchange() {
		return
	}
	found := partner.IsValid()
	if !found {
		partner, found = n.cfg.Members.AnyOther()
	}
	if found {
		n.exchanges.Allow()
		n.join(partner)
	}
	n.agreement.record(true, partner)
}
