package gossip

import (
	"github.com/fxamacker/cbor/v2"
	"github.com/hashicorp/memberlist"
)

// messageRetransmitMult is half as much again as memberlist's own, because no exchange of lists makes up for a lost message.
const messageRetransmitMult = 6

// message is what peers gossip besides memberlist's own messages. A peer ignores one of which it knows no field.
type message struct {
	Retirement *retirement `cbor:"1,keyasint,omitempty"`
}

// retirement names one run of a peer, so that it cannot affect a successor of the same name.
type retirement struct {
	Name string `cbor:"1,keyasint"`
	Boot int64  `cbor:"2,keyasint"`
}

// broadcast is a message in the queue, where it replaces an earlier one about the same member.
type broadcast struct {
	member string
	data   []byte
}

func (b broadcast) Name() string                        { return b.member }
func (b broadcast) Message() []byte                     { return b.data }
func (broadcast) Invalidates(memberlist.Broadcast) bool { return false } // the queue goes by Name
func (broadcast) Finished()                             {}

// Retire marks one run of a member as gone for good and, if that is new to this peer, gossips it.
// The first release neither understands that message nor passes it on.
func (n *Node) Retire(name string, boot int64) {
	if n.cfg.Members.Retire(name, boot) {
		data, _ := cbor.Marshal(message{Retirement: &retirement{name, boot}}) // plain fields always encode
		n.messages.QueueBroadcast(broadcast{name, data})
		n.messages.Prune(maxBacklog)
	}
}

func (d delegate) GetBroadcasts(overhead, limit int) [][]byte {
	return d.node.messages.GetBroadcasts(overhead, limit)
}

func (d delegate) NotifyMsg(data []byte) {
	var received message
	if err := cbor.Unmarshal(data, &received); err != nil {
		d.node.cfg.Log.Debug("cannot read a gossiped message", "error", err)
	} else if received.Retirement != nil {
		d.node.Retire(received.Retirement.Name, received.Retirement.Boot)
	}
}
