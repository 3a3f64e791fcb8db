package surface

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/yaml"
)

// CRDs is what a stream of manifests says about custom resources.
type CRDs struct {
	// Surface has all but the schemas: names, scopes, versions, subresources and printer columns.
	Surface Surface
	// Schemas are keyed by the CRD's name and version.
	Schemas map[string]Schema
}

type crdSpec struct {
	Scope string
	Names struct {
		Kind, ListKind, Singular string
		ShortNames, Categories   []string
	}
	Versions []struct {
		Name                     string
		Served, Storage          bool
		Subresources             map[string]Schema
		Schema                   struct{ OpenAPIV3Schema Schema }
		AdditionalPrinterColumns []struct{ Name, Type string }
	}
}

// ParseCRDs reads the CustomResourceDefinitions among YAML documents, such as those that helm template prints.
func ParseCRDs(manifests string) (CRDs, error) {
	crds := CRDs{Surface: Surface{}, Schemas: map[string]Schema{}}
	decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(manifests))
	for {
		var object struct {
			Kind     string
			Metadata struct{ Name string }
			Spec     crdSpec
		}
		err := decoder.Decode(&object)
		if errors.Is(err, io.EOF) {
			return crds, nil
		}
		if err != nil {
			return CRDs{}, err
		}
		if object.Kind == "CustomResourceDefinition" {
			crds.add("CRD "+object.Metadata.Name, object.Spec)
		}
	}
}

func (c CRDs) add(name string, spec crdSpec) {
	c.Surface[name+", scope"] = spec.Scope
	c.Surface[name+", kinds"] = spec.Names.Kind + " " + spec.Names.ListKind
	for _, alias := range slices.Concat([]string{spec.Names.Singular}, spec.Names.ShortNames, spec.Names.Categories) {
		c.Surface[name+", name "+alias] = ""
	}
	for _, version := range spec.Versions {
		name := name + "/" + version.Name
		c.Schemas[name] = version.Schema.OpenAPIV3Schema
		c.Surface[name] = fmt.Sprintf("served: %t, storage: %t", version.Served, version.Storage)
		for subresource := range version.Subresources {
			c.Surface[name+", subresource "+subresource] = ""
		}
		for _, column := range version.AdditionalPrinterColumns {
			c.Surface[name+", printer column "+column.Name] = column.Type
		}
	}
}

// CRDBreaks returns what current has removed from the release's CRDs or changed in them.
func CRDBreaks(release, current CRDs) []string {
	breaks := Breaks(release.Surface, current.Surface)
	for _, name := range slices.Sorted(maps.Keys(release.Schemas)) {
		if schema, exists := current.Schemas[name]; exists {
			breaks = append(breaks, SchemaBreaks(name, release.Schemas[name], schema)...)
		}
	}
	return breaks
}
