package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
)

// cpu compares what two peers spend on moving a blob with the work that cannot be avoided.
func (b *bench) cpu(ctx context.Context) error {
	const size, holder = 512 * mib, 0
	perGiB := func(spent time.Duration) float64 { return spent.Seconds() * (1 << 30) / size }
	return b.repeated(ctx, b.repeat, layout{nodes: 2}, func(l *lab) error {
		if err := l.startMesh(ctx, nil, "--replicas", "1"); err != nil {
			return err
		}
		what, err := l.push(ctx, size)
		if err != nil {
			return err
		}
		if err := l.pull(ctx, holder, l.throughMesh, what); err != nil {
			return err
		}
		time.Sleep(2 * time.Second)
		before, err := l.meshCPU()
		if err != nil {
			return err
		}
		moved, err := l.rollout(ctx, l.allBut(holder), l.throughMesh, what)
		if err != nil {
			return err
		}
		if moved.upstreamBytes > size/100 {
			return fmt.Errorf("upstream sent %.0f bytes, though a peer had the blob", moved.upstreamBytes)
		}
		if _, err := l.mesh.Peers[holder].AwaitHolders(ctx, time.Minute, what.digest, 2); err != nil {
			return err
		}
		after, err := l.meshCPU()
		if err != nil {
			return err
		}
		least, _, err := plainCopy(ctx, l.mesh.Peers[holder].BlobFile(what.largest), filepath.Join(l.dir, "copy"))
		if err != nil {
			return err
		}
		l.report.note("a TLS copy, a SHA-256 and a file write", perGiB(least), "s/GiB")
		l.report.note("both peers, serving the client too", perGiB(after-before), "s/GiB")
		l.report.check("both peers over the plain copy", float64(after-before)/float64(least), "times", goal{AtMost: 1.5})
		return l.checkMemory()
	})
}

func (l *lab) meshCPU() (total time.Duration, err error) {
	for _, peer := range l.mesh.Peers {
		usage, err := peer.Process().Usage()
		if err != nil {
			return 0, err
		}
		total += usage.CPU
	}
	return total, nil
}

// plainCopy returns the CPU time of both ends of an HTTPS download that is hashed and saved, and the time until its last
// byte. That leaves out the wait for the disk, which a peer's client need not share.
func plainCopy(ctx context.Context, from, to string) (cpu, elapsed time.Duration, err error) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, from) }))
	defer server.Close()
	file, err := os.Create(to)
	if err != nil {
		return 0, 0, err
	}
	defer file.Close()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
	if err != nil {
		return 0, 0, err
	}
	before, started := ownCPU(), time.Now()
	response, err := server.Client().Do(request)
	if err != nil {
		return 0, 0, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return 0, 0, fmt.Errorf("serving %s: %s", from, response.Status)
	}
	if _, err := io.CopyBuffer(io.MultiWriter(sha256.New(), file), response.Body, make([]byte, mib)); err != nil {
		return 0, 0, err
	}
	elapsed = time.Since(started)
	err = file.Sync()
	return ownCPU() - before, elapsed, err
}

func ownCPU() time.Duration { return cpuOf(syscall.RUSAGE_SELF) }

func cpuOf(who int) time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(who, &usage) // fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// labCPU is what the benchmark and the programs of its lab have spent, whatever else the machine runs.
func (l *lab) labCPU() time.Duration {
	processes := []*proc.Process{l.upstream.Process}
	for _, daemon := range l.runtimes {
		processes = append(processes, daemon.Process)
	}
	if l.mesh != nil {
		for _, peer := range l.mesh.Peers {
			processes = append(processes, peer.Process())
		}
	}
	total := ownCPU() + cpuOf(syscall.RUSAGE_CHILDREN)
	for _, process := range processes {
		usage, _ := process.Usage() // one that has ended counts among the children
		total += usage.CPU
	}
	return total
}
