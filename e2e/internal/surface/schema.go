package surface

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Schema is a decoded JSON Schema, or the OpenAPI schema of a CRD.
type Schema = map[string]any

// SchemaBreaks returns the ways in which current may refuse or alter a value that release accepts, and the validations that it has lost.
//
// These changes pass: a new optional property, another type or enum value, a wider bound, a pattern extended to "OLD|MORE",
// a field that is no longer required, and any description or message. Any other difference is a break.
func SchemaBreaks(name string, release, current Schema) []string {
	c := schemaComparison{releaseRoot: release, currentRoot: current}
	c.compare(name+" $", release, current)
	return c.breaks
}

type schemaComparison struct {
	releaseRoot, currentRoot Schema
	breaks                   []string
}

func (c *schemaComparison) compare(path string, release, current Schema) {
	release = normalize(c.releaseRoot, release)
	current = normalize(c.currentRoot, current)
	keywords := maps.Clone(release)
	maps.Copy(keywords, current)
	for _, keyword := range slices.Sorted(maps.Keys(keywords)) {
		was, is := release[keyword], current[keyword]
		wasSchema, wasObject := was.(Schema)
		isSchema, isObject := is.(Schema)
		switch {
		case keyword == "properties":
			c.compareProperties(path, wasSchema, isSchema)
		case keyword == "required":
			for _, field := range missing(is, was) {
				c.breaks = append(c.breaks, fmt.Sprintf("%s: %s is newly required", path, field))
			}
		case (keyword == "items" || keyword == "additionalProperties") && wasObject && isObject:
			c.compare(path+"[]", wasSchema, isSchema)
		case encode(was) != encode(is) && !widens(keyword, was, is):
			c.breaks = append(c.breaks, fmt.Sprintf("%s: %s changed from %s to %s", path, keyword, encode(was), encode(is)))
		}
	}
}

func (c *schemaComparison) compareProperties(path string, release, current Schema) {
	for _, name := range slices.Sorted(maps.Keys(release)) {
		was, _ := release[name].(Schema)
		if is, exists := current[name].(Schema); exists {
			c.compare(path+"."+name, was, is)
		} else {
			c.breaks = append(c.breaks, path+"."+name+": removed")
		}
	}
}

// widens reports whether a keyword's new value accepts all that its old value did.
func widens(keyword string, was, is any) bool {
	if was == nil || is == nil {
		return false
	}
	wasNumber, _ := was.(float64)
	isNumber, _ := is.(float64)
	switch keyword {
	case "type", "enum":
		return len(missing(was, is)) == 0
	case "minimum", "minLength", "minItems", "minProperties":
		return isNumber < wasNumber
	case "maximum", "maxLength", "maxItems", "maxProperties":
		return isNumber > wasNumber
	case "pattern":
		return strings.HasPrefix(fmt.Sprint(is), fmt.Sprint(was)+"|")
	default:
		return false
	}
}

// missing returns the JSON of the elements of wanted that are not in list.
func missing(wanted, list any) []string {
	present := elements(list)
	return slices.DeleteFunc(elements(wanted), func(element string) bool { return slices.Contains(present, element) })
}

// elements returns the JSON of each element of a list. A single value counts as a list of one.
func elements(value any) []string {
	list, isList := value.([]any)
	if !isList && value != nil {
		list = []any{value}
	}
	var encoded []string
	for _, element := range list {
		encoded = append(encoded, encode(element))
	}
	return encoded
}

// normalize returns a copy of one level of a schema in which equivalent spellings are the same.
func normalize(root, schema Schema) Schema {
	normal := Schema{}
	if reference, refers := schema["$ref"].(string); refers {
		target := root
		for key := range strings.SplitSeq(strings.TrimPrefix(reference, "#/"), "/") {
			target, _ = target[key].(Schema)
		}
		maps.Copy(normal, normalize(root, target))
	}
	if all, _ := schema["allOf"].([]any); len(all) == 1 {
		only, _ := all[0].(Schema)
		maps.Copy(normal, normalize(root, only))
		schema = maps.Clone(schema)
		delete(schema, "allOf")
	}
	maps.Copy(normal, schema)
	for _, keyword := range []string{"$ref", "$schema", "$defs", "$comment", "definitions", "description", "title", "example", "examples"} {
		delete(normal, keyword)
	}
	implied := Schema{"x-kubernetes-list-type": "atomic", "x-kubernetes-map-type": "granular", "nullable": false}
	if normal["x-kubernetes-int-or-string"] == true {
		implied["anyOf"] = []Schema{{"type": "integer"}, {"type": "string"}}
	}
	for keyword, value := range implied {
		if encode(normal[keyword]) == encode(value) {
			delete(normal, keyword)
		}
	}
	if validations, validates := normal["x-kubernetes-validations"].([]any); validates {
		var rules []string
		for _, validation := range validations {
			fields, _ := validation.(Schema)
			rules = append(rules, strings.Join(strings.Fields(fmt.Sprint(fields["rule"])), " "))
		}
		slices.Sort(rules)
		normal["x-kubernetes-validations"] = rules
	}
	return normal
}
