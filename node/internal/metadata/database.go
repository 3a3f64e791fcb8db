package metadata

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"log/slog"
	"os"
	"runtime/debug"
	"sync/atomic"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

const (
	bucketName = "records"
	// growthStep replaces bbolt's default of 16 MiB, which would take up most of a small --max-size.
	growthStep   = 256 << 10
	checksumSize = 4
	// briefStop is longer than a peer takes to hand over to its successor.
	briefStop = 30 * time.Second
)

// database is the file that backs the records in memory. If anything goes wrong with it, it is rewritten from memory.
type database struct {
	writing chan struct{} // held while writing
	path    string
	bolt    *bolt.DB // nil when the file must be rewritten
	closed  bool
	size    atomic.Int64
	failure atomic.Pointer[error]
	// stoppedBriefly means that the file was in use within briefStop before it was opened.
	stoppedBriefly bool
}

func (d *database) lock() (unlock func()) {
	d.writing <- struct{}{}
	return func() { <-d.writing }
}

// change stores an entry, or deletes the key if the entry is empty.
type change struct {
	key   record.Key
	entry record.Entry
}

// recovering turns the panics and memory faults that a damaged file causes in bbolt into errors.
func recovering(work func() error) (err error) {
	previous := debug.SetPanicOnFault(true)
	defer debug.SetPanicOnFault(previous)
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("damaged: %v", cause)
		}
	}()
	return work()
}

func openBolt(path string, readOnly bool) (*bolt.DB, error) {
	db, err := bolt.Open(path, 0o600, &bolt.Options{Timeout: time.Second, ReadOnly: readOnly, FreelistType: bolt.FreelistMapType})
	if err == nil {
		db.AllocSize = growthStep
	}
	return db, err
}

func (d *database) open() (err error) {
	d.bolt, err = openBolt(d.path, false)
	return err
}

// openDatabase calls load for each record that is readable.
func openDatabase(path string, log *slog.Logger, load func(record.Entry)) *database {
	d := &database{path: path, writing: make(chan struct{}, 1)}
	info, err := os.Lstat(path)
	if errors.Is(err, os.ErrNotExist) {
		return d
	}
	d.stoppedBriefly = err == nil && time.Since(info.ModTime()).Abs() < briefStop
	// The file is first opened read-only: opening it to write parses the free list, and damage there should lose no record.
	err = recovering(func() error { return readAll(path, load) })
	if err == nil {
		err = recovering(d.open)
	}
	if err != nil {
		log.Warn("the records on disk are damaged; keeping what is readable and getting the rest from other peers", "path", path, "error", err)
	}
	d.updateSize()
	return d
}

func readAll(path string, load func(record.Entry)) error {
	db, err := openBolt(path, true)
	if err != nil {
		return err
	}
	defer db.Close()
	return db.View(func(tx *bolt.Tx) error {
		bucket := tx.Bucket([]byte(bucketName))
		if bucket == nil {
			return errors.New("it has no records")
		}
		var damage error
		// A damaged page can point back at an earlier one. Reading more than the file holds reveals such a loop.
		unread := tx.Size()
		err := bucket.ForEach(func(key, value []byte) error {
			unread -= int64(len(value)) + 1
			if unread < 0 {
				return errors.New("its pages form a loop")
			}
			e, err := decodeValue(value)
			if err == nil {
				load(e)
			}
			if err != nil || e.Key().String() != string(key) {
				damage = errors.Join(errors.New("a record is unreadable"), err)
			}
			return nil
		})
		return errors.Join(err, damage)
	})
}

// encodeValue puts a CRC-32 before the encoded entry, since bbolt checks only its own header pages.
func encodeValue(e record.Entry) []byte {
	data := e.EncodeForDisk()
	value := binary.BigEndian.AppendUint32(make([]byte, 0, checksumSize+len(data)), crc32.ChecksumIEEE(data))
	return append(value, data...)
}

func decodeValue(value []byte) (record.Entry, error) {
	if len(value) < checksumSize || binary.BigEndian.Uint32(value) != crc32.ChecksumIEEE(value[checksumSize:]) {
		return record.Entry{}, errors.New("wrong checksum")
	}
	return record.Decode(value[checksumSize:])
}

func write(db *bolt.DB, changes []change) error {
	return recovering(func() error {
		return db.Update(func(tx *bolt.Tx) error {
			bucket, err := tx.CreateBucketIfNotExists([]byte(bucketName))
			for i := 0; i < len(changes) && err == nil; i++ {
				key := []byte(changes[i].key.String())
				if changes[i].entry == (record.Entry{}) {
					err = bucket.Delete(key)
				} else {
					err = bucket.Put(key, encodeValue(changes[i].entry))
				}
			}
			return err
		})
	})
}

// rewrite writes a new file, and replaces the old one only once the new one is complete.
func (d *database) rewrite(all []change) error {
	fresh := d.path + ".new"
	if err := os.RemoveAll(fresh); err != nil {
		return err
	}
	db, err := openBolt(fresh, false)
	if err != nil {
		return err
	}
	err = errors.Join(write(db, all), db.Close())
	if err == nil {
		if info, statErr := os.Lstat(d.path); statErr == nil && info.IsDir() {
			_ = os.RemoveAll(d.path) // Rename reports it if this fails
		}
		err = os.Rename(fresh, d.path)
	}
	if err != nil {
		_ = os.Remove(fresh)
		return err
	}
	return d.open()
}

// updateSize reports false if somebody has removed or truncated the file.
func (d *database) updateSize() (intact bool) {
	info, err := os.Stat(d.path)
	if err != nil {
		d.size.Store(0)
		return false
	}
	previous := d.size.Swap(info.Size())
	return previous <= info.Size()
}

// close makes the next flush rewrite the file.
func (d *database) close() {
	if d.bolt != nil {
		_ = recovering(d.bolt.Close) // every write has been synced
		d.bolt = nil
	}
}

// shutDown closes the file for good, and sets its time so that the next start can tell how long the peer was down.
func (d *database) shutDown() {
	unlock := d.lock()
	defer unlock()
	d.closed = true
	d.close()
	_ = os.Chtimes(d.path, time.Time{}, time.Now()) // with an older time, the next start only asks more
}
