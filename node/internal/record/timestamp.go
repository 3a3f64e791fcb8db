package record

import "time"

// Timestamp is a time in milliseconds since 1970.
type Timestamp int64

// TimestampOf converts a time.
func TimestampOf(t time.Time) Timestamp { return Timestamp(t.UnixMilli()) }

// Next returns a timestamp for now that is later than s, even if the clock that wrote s is ahead of this one.
func (s Timestamp) Next(now time.Time) Timestamp { return max(s+1, TimestampOf(now)) }

// Time converts the timestamp back.
func (s Timestamp) Time() time.Time { return time.UnixMilli(int64(s)) }
