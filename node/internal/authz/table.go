package authz

import (
	"context"
	"encoding/binary"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/fxamacker/cbor/v2"
	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

const (
	// maxTableGrants holds three tokens for each of 5,000 nodes.
	maxTableGrants = 16384
	savePause      = 5 * time.Second
	checksumSize   = 8
)

type tableKey struct{ repo, credentialHash string }

type tableRow struct {
	Repo  string       `cbor:"1,keyasint"`
	Grant record.Grant `cbor:"2,keyasint"`
}

// GrantTable is this peer's overflow grants, of which it drops the least recently used. It is safe for concurrent use.
type GrantTable struct {
	changed loop.Signal

	mu   sync.Mutex
	rows *simplelru.LRU[tableKey, tableRow]
}

// NewGrantTable returns the table that SaveChanges saved, or an empty one if that is missing or damaged.
func NewGrantTable(saved []byte) *GrantTable {
	t := &GrantTable{changed: loop.NewSignal()}
	t.rows, _ = simplelru.NewLRU[tableKey, tableRow](maxTableGrants, nil) // fails only for a size below 1
	if len(saved) < checksumSize || binary.BigEndian.Uint64(saved) != xxhash.Sum64(saved[checksumSize:]) {
		return t
	}
	var rows []tableRow
	if cbor.Unmarshal(saved[checksumSize:], &rows) != nil {
		return t
	}
	for _, row := range rows {
		t.rows.Add(tableKey{row.Repo, row.Grant.CredentialHash}, row)
	}
	return t
}

// SaveChanges calls save with the whole table after it has changed, until ctx ends.
func (t *GrantTable) SaveChanges(ctx context.Context, save func([]byte)) {
	for ctx.Err() == nil {
		select {
		case <-t.changed:
			save(t.encode())
			loop.Sleep(ctx, savePause)
		case <-ctx.Done():
		}
	}
	if len(t.changed) > 0 {
		save(t.encode())
	}
}

func (t *GrantTable) encode() []byte {
	t.mu.Lock()
	rows := t.rows.Values()
	t.mu.Unlock()
	data, _ := cbor.Marshal(rows) // plain fields always encode
	return append(binary.BigEndian.AppendUint64(nil, xxhash.Sum64(data)), data...)
}

func (t *GrantTable) isEmpty() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.rows.Len() == 0
}

// get returns a grant that is not Valid if there is none.
func (t *GrantTable) get(repo, credentialHash string) record.Grant {
	t.mu.Lock()
	defer t.mu.Unlock()
	row, _ := t.rows.Get(tableKey{repo, credentialHash})
	row.Grant.CredentialHash = credentialHash
	return row.Grant
}

// put keeps the newer of a grant and the one that it has.
func (t *GrantTable) put(repo string, grant record.Grant) {
	t.mu.Lock()
	defer t.mu.Unlock()
	key := tableKey{repo, grant.CredentialHash}
	old, _ := t.rows.Get(key)
	if merged := old.Grant.Merge(grant); merged.Updated != old.Grant.Updated || merged.Revoked != old.Grant.Revoked {
		t.rows.Add(key, tableRow{Repo: repo, Grant: merged})
		t.changed.Notify()
	}
}

func (t *GrantTable) remove(repo, credentialHash string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.rows.Remove(tableKey{repo, credentialHash}) {
		t.changed.Notify()
	}
}
