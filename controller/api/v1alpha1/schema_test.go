package v1alpha1

import (
	"encoding/json"
	"maps"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"
)

type openAPI struct {
	Properties map[string]openAPI
	Items      *openAPI
}

// The API server silently drops a field that the schema lacks.
func TestSchemaHasEveryField(t *testing.T) {
	for name, kind := range map[string]reflect.Type{
		"cachedimage":   reflect.TypeFor[CachedImage](),
		"imageset":      reflect.TypeFor[ImageSet](),
		"membercluster": reflect.TypeFor[MemberCluster](),
	} {
		var crd struct {
			Spec struct {
				Versions []struct {
					Schema struct{ OpenAPIV3Schema openAPI }
				}
			}
		}
		text, err := os.ReadFile("../../../charts/kuik-mesh/templates/crd-" + name + ".yaml")
		require.NoError(t, err)
		require.NoError(t, yaml.Unmarshal(regexp.MustCompile(`{{.*}}`).ReplaceAll(text, nil), &crd))
		for _, part := range []string{"Spec", "Status"} {
			field, _ := kind.FieldByName(part)
			compare(t, field.Type, crd.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties[strings.ToLower(part)])
		}
	}
}

func compare(t *testing.T, kind reflect.Type, schema openAPI) {
	switch {
	case kind.Kind() == reflect.Pointer:
		compare(t, kind.Elem(), schema)
	case kind.Kind() == reflect.Slice:
		require.NotNil(t, schema.Items, kind)
		compare(t, kind.Elem(), *schema.Items)
	case kind.Kind() == reflect.Struct && !kind.Implements(reflect.TypeFor[json.Marshaler]()):
		var fields []string
		for field := range kind.Fields() {
			tag, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			fields = append(fields, tag)
			compare(t, field.Type, schema.Properties[tag])
		}
		assert.ElementsMatch(t, fields, slices.Collect(maps.Keys(schema.Properties)), kind)
	}
}
