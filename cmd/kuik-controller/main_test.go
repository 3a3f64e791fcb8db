package main

import (
	"context"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestBadArgumentsAreRefusedBeforeConnecting(t *testing.T) {
	for line, want := range map[string]string{
		"serve --log-level loud": "give debug, info, warn or error",
		"serve --log-format xml": "give text or json",
		"cleanup --remove-data":  "give kuik-mesh's image with --image",
	} {
		root := rootCommand()
		root.SetArgs(append(strings.Fields(line), "--kubeconfig", filepath.Join(t.TempDir(), "missing")))
		assert.ErrorContains(t, root.ExecuteContext(t.Context()), want, line)
	}
}

func TestServingLingersAfterTheSignal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		signalled, signal := context.WithCancel(t.Context())
		ctx, cancel := withLinger(signalled, 2*time.Second)
		defer cancel()
		time.Sleep(time.Hour)
		signal()
		began := time.Now()
		<-ctx.Done()
		assert.Equal(t, 2*time.Second, time.Since(began))
	})
}
