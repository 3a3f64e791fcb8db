// Command kuik-pause does nothing until it is stopped. An ImageSet runs it in
// each image that it pre-pulls, since an image may contain no program that just waits.
//
// It is a program of its own so that each of those containers stays small.
// Given a path, it copies itself there instead.
package main

import (
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
)

func main() {
	var err error
	switch {
	case len(os.Args) == 1:
		stop := make(chan os.Signal, 1)
		signal.Notify(stop, os.Interrupt, syscall.SIGTERM)
		<-stop
	case len(os.Args) == 2 && !strings.HasPrefix(os.Args[1], "-"):
		err = copySelf(os.Args[1])
	default:
		fmt.Fprintln(os.Stderr, "kuik-pause waits for a signal. kuik-pause PATH copies this program to PATH.")
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "kuik-pause:", err)
		os.Exit(1)
	}
}

// copySelf writes a temporary file and renames it, because an earlier copy cannot be overwritten while it is running.
func copySelf(to string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	program, err := os.ReadFile(self)
	if err != nil {
		return err
	}
	if err := os.WriteFile(to+".new", program, 0o755); err != nil {
		return err
	}
	return os.Rename(to+".new", to)
}
