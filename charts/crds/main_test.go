package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const generated = `
metadata: {name: example, annotations: {controller-gen.kubebuilder.io/version: v1}}
kind: CustomResourceDefinition
spec:
  versions:
    - additionalPrinterColumns: [{name: Clusters, type: string, jsonPath: .status.readyClusters}]
      schema: {nodeSelector: {maxProperties: 64, additionalProperties: {type: string}}}
`

func TestConvert(t *testing.T) {
	source, target := filepath.Join(t.TempDir(), "crd.yaml"), filepath.Join(t.TempDir(), "template.yaml")
	require.NoError(t, os.WriteFile(source, []byte(generated), 0o600))
	require.NoError(t, convert("imageset", source, target))
	template, err := os.ReadFile(target)
	require.NoError(t, err)
	for _, want := range []string{header, labels, "hub.enabled }}\n" + clustersColumn + "{{- end }}", "maxLength: 63", "maxProperties: 64"} {
		assert.Contains(t, string(template), want)
	}
	assert.NotContains(t, string(template), "controller-gen")
}
