package surface

import (
	"encoding/json"
	"fmt"
)

// AddJSON records the path and the type of every field in a JSON document. The elements of an array share one path.
func (s Surface) AddJSON(name string, document []byte) error {
	var value any
	if err := json.Unmarshal(document, &value); err != nil {
		return fmt.Errorf("%s is not JSON: %w: %.200q", name, err, document)
	}
	s.addShape("JSON of "+name+": $", value)
	return nil
}

func (s Surface) addShape(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		s[path] = "object"
		for key, field := range value {
			s.addShape(path+"."+key, field)
		}
	case []any:
		s[path] = "array"
		for _, element := range value {
			s.addShape(path+"[]", element)
		}
	case string:
		s[path] = "string"
	case float64:
		s[path] = "number"
	case bool:
		s[path] = "boolean"
	}
}

// AddDefaults records each value in a decoded values.yaml. A map may gain keys, but a list must stay as it is.
func (s Surface) AddDefaults(path string, values map[string]any) {
	for key, value := range values {
		if nested, isMap := value.(map[string]any); isMap {
			s[path+key] = "a map"
			s.AddDefaults(path+key+".", nested)
		} else {
			s[path+key] = encode(value)
		}
	}
}

// encode returns the JSON of a value that was decoded from JSON. Keys are sorted, so equal values give equal text.
func encode(value any) string {
	text, _ := json.Marshal(value) // what was decoded can be encoded
	return string(text)
}
