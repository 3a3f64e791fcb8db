package rpc

import (
	"net"
	"time"
)

const keepAlivePeriod = 30 * time.Second

// setSocketOptions sets the same options as libp2p's own transport. The connection works without them, so errors are ignored.
func setSocketOptions(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // a closed connection is reset, and does not stay in TIME_WAIT
		_ = tcp.SetKeepAlivePeriod(keepAlivePeriod)
	}
}
