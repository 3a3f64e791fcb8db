package gossip

import (
	"errors"
	"reflect"

	"github.com/hashicorp/memberlist"
)

// maxBacklog is how many messages may wait to be gossiped. Sending that many in full takes up to a minute.
// Those that have been sent most often are dropped first, and repairList makes up for any that were still needed.
const maxBacklog = 1024

// backlogOf returns memberlist's queue of messages to gossip, which it neither bounds nor exports.
// The queue's type is exported, and its methods are safe for concurrent use.
func backlogOf(list *memberlist.Memberlist) (*memberlist.TransmitLimitedQueue, error) {
	field := reflect.ValueOf(list).Elem().FieldByName("broadcasts")
	if !field.IsValid() || field.Type() != reflect.TypeFor[*memberlist.TransmitLimitedQueue]() {
		return nil, errors.New("this version of memberlist keeps its broadcasts elsewhere; build with the version in go.mod")
	}
	return (*memberlist.TransmitLimitedQueue)(field.UnsafePointer()), nil
}

// noteJoin is called before the list of a joined peer is merged.
func (n *Node) noteJoin(theirSize int) {
	if theirSize > 2*n.cfg.Members.Size()+smallMesh {
		n.learningMesh.Store(true)
	}
}

// dropJoinBacklog is called after a list has been merged. memberlist gossips each member that it learns as if that were news,
// so a peer that has just learned the whole mesh would spend minutes on telling it what it knows, and delay what is new.
func (n *Node) dropJoinBacklog() {
	backlog := n.backlog.Load()
	if backlog != nil && n.learningMesh.Swap(false) {
		backlog.Prune(0)
		n.selfChanged.Notify() // this peer's own message was among them
	}
}
