package membership

import (
	"encoding/binary"

	"github.com/cespare/xxhash/v2"
)

// checksumOf covers a member's run, and what it can change in that run. It is part of the peer protocol.
func checksumOf(name string, meta Meta) uint64 {
	data := make([]byte, 0, 128)
	for _, number := range []int64{meta.Boot, meta.Capacity, meta.Room} {
		data = binary.BigEndian.AppendUint64(data, uint64(number))
	}
	var flags byte
	if meta.Draining {
		flags |= 1
	}
	if meta.Durable {
		flags |= 2
	}
	data = append(data, flags)
	data = append(data, name+"/"+meta.Zone...)
	return xxhash.Sum64(data)
}

// Checksum is the same on two peers that have heard the same of the same running members.
// It leaves out suspicion, retirement and the dead, on which peers need not agree.
func (l *List) Checksum() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.checksum
}
