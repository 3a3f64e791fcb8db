package doctor

import (
	"context"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/datadir"
)

const (
	probeFile = "doctor.tmp"
	probeSize = 1 << 20
	slowDisk  = 2 * time.Second
)

func (d *Doctor) runtime() (found checks) {
	if d.Runtime != nil {
		found = d.Runtime()
	}
	if last := d.LastPull(); last != nil {
		found.pass(api.StepRuntime, "%.60q pulled through this peer %s", last.UserAgent, humanize.Time(last.At))
	} else {
		found.skip(api.StepRuntime, "nothing has pulled through this peer since it started")
	}
	return found
}

func (d *Doctor) endpoint(ctx context.Context) (found checks) {
	if d.Endpoint == "" {
		found.skip(api.StepEndpoint, "the pull endpoint has no fixed port")
		return found
	}
	if err := probeEndpoint(ctx, d.Endpoint); err != nil {
		found.add(api.StepEndpoint, api.ResultFailed,
			"Check that localhost resolves to a loopback address, and that no firewall rule or hostPort takes that port.",
			"%s does not lead to this peer: %v", d.Endpoint, err)
	} else {
		found.pass(api.StepEndpoint, "%s answers", d.Endpoint)
	}
	return found
}

func probeEndpoint(ctx context.Context, endpoint string) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+endpoint+"/v2/", nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if !strings.Contains(response.Header.Get("Www-Authenticate"), "kuik") {
		return errors.New("something else answers there, with " + response.Status)
	}
	return nil
}

func (d *Doctor) disk(ctx context.Context) (found checks) {
	const stillServes = " Until then images are streamed through this peer and not kept."
	dir := d.Dir
	size := func(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }
	took, err := d.tryWrite(ctx)
	var disk datadir.Disk
	if err == nil { // otherwise this may hang too
		disk, err = datadir.DiskOf(dir)
	}
	switch {
	case err != nil:
		found.add(api.StepDisk, api.ResultFailed, "Check that the disk is not full, read-only or broken."+stillServes,
			"cannot write to %s: %v", dir, err)
	case d.Quota.DiskLow():
		found.add(api.StepDisk, api.ResultFailed, "Free space on it, or lower --min-free if no kubelet shares it."+stillServes,
			"the disk of %s has %s free, and --min-free keeps %s", dir, size(disk.Free), size(d.MinFree))
	case took > slowDisk:
		found.add(api.StepDisk, api.ResultWarning, "Look for what else keeps the disk busy.",
			"writing %s to %s took %s", size(probeSize), dir, took.Round(time.Millisecond))
	case d.Quota.Room() == 0:
		found.add(api.StepDisk, api.ResultWarning, "Raise --max-size, add peers or want fewer replicas.",
			"wanted replicas fill %s, which may use %s", dir, size(d.Quota.Limit()))
	default:
		found.pass(api.StepDisk, "%s is writable and uses %s of %s; its disk has %s free",
			dir, size(d.Used()), size(d.Quota.Limit()), size(disk.Free))
	}
	return found
}

// tryWrite gives up on a disk that hangs. Such a write cannot be cancelled, so callers share the one that is under way.
func (d *Doctor) tryWrite(ctx context.Context) (time.Duration, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, 2*stepTimeout, errors.New("a write hangs"))
	defer cancel()
	done := d.testWrite.DoChan(probeFile, func() (any, error) {
		started := time.Now()
		err := writeSynced(filepath.Join(d.Dir, probeFile))
		return time.Since(started), err
	})
	select {
	case result := <-done:
		return result.Val.(time.Duration), result.Err
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
}

func writeSynced(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(make([]byte, probeSize))
	return errors.Join(err, file.Sync(), file.Close(), os.Remove(path))
}
