package scenario

import (
	"cmp"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
)

const maxFileSize = 8 << 20

const (
	maxNodes  = 20_000
	maxImages = 10_000
	maxLayers = 128
	maxEvents = 10_000
	// maxTime keeps a run shorter than the default expiry of images, which is not modelled.
	maxTime = 30 * 24 * time.Hour
	// maxDownloadTime bounds the number of reports that one download sends to its coordinator.
	maxDownloadTime = 6 * time.Hour
	maxDownloads    = 1_000_000
	// Each change of membership can evaluate every pair of an image and a node.
	maxPairs       = 10_000_000
	maxPairReviews = 2_000_000_000
)

// load is an upper estimate of the work in a run.
type load struct {
	nodes, created, downloads, changes float64
	slowest                            Rate
}

func (l *load) add(pool Pool) {
	l.nodes += float64(pool.Nodes)
	l.created += float64(pool.Nodes)
	l.slowest = min(l.slowest, pool.Link, cmp.Or(pool.Uplink, pool.Link), cmp.Or(pool.DiskSpeed, pool.Link))
}

func (s *Scenario) load() load {
	l := load{slowest: min(s.Upstream.Link, s.Peer.BackgroundRate), changes: 1}
	layersOf := func(images []int) (layers float64) {
		for _, i := range images {
			layers += float64(len(s.Images[i].Layers))
		}
		return layers
	}
	for _, pool := range s.Pools {
		l.add(pool)
	}
	for _, event := range s.Events {
		switch a := event.Action.(type) {
		case Join:
			l.add(a.Pool)
			l.changes++
		case Pull:
			l.downloads += min(float64(a.Nodes), l.nodes) * layersOf(a.Images)
		case Churn:
			kills := a.Rate.PerSecond(int(l.nodes)) * a.For.Seconds()
			l.created += kills
			l.changes += kills
			l.downloads += kills * layersOf(a.Images)
		case Kill, Revive, Partition, Heal:
			l.changes++
		}
	}
	for _, image := range s.Images {
		l.downloads += min(float64(cmp.Or(image.Replicas, s.Peer.Replicas)), l.nodes) * float64(len(image.Layers))
	}
	return l
}

func (s *Scenario) checkLimits() error {
	l := s.load()
	count := func(n float64) string { return humanize.Comma(int64(min(n, 1e18))) }
	pairs := l.nodes * float64(len(s.Images))
	switch {
	case l.created > maxNodes:
		return fmt.Errorf("this has %s nodes, counting those that join or churn, and the limit is %s; use fewer",
			count(l.created), count(maxNodes))
	case l.downloads > maxDownloads:
		return fmt.Errorf("this has up to %s downloads of layers, and the limit is %s; pull on fewer nodes, or merge layers",
			count(l.downloads), count(maxDownloads))
	case pairs > maxPairs:
		return fmt.Errorf("nodes times images is %s, and the limit is %s; use fewer images", count(pairs), count(maxPairs))
	case pairs*l.changes > maxPairReviews:
		return fmt.Errorf("nodes times images times changes of membership is %s, and the limit is %s; use fewer images or less churn",
			count(pairs*l.changes), count(maxPairReviews))
	}
	for _, image := range s.Images {
		if hours := float64(image.Size()) / float64(l.slowest) / 3600; hours > maxDownloadTime.Hours() {
			return fmt.Errorf("image %q would take %s hours over the slowest link, and the limit is %.0f; "+
				"check the units of its layers and of the links", image.Name, count(hours), maxDownloadTime.Hours())
		}
	}
	return nil
}
