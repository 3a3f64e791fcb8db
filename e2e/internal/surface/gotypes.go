package surface

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
)

// AddGoTypes records the JSON form of each exported struct that has json tags, in the importable packages of the module at source.
// That covers the fields that a running program rarely prints. apidiff does not look at tags.
func (s Surface) AddGoTypes(ctx context.Context, source string) error {
	list := exec.CommandContext(ctx, "go", "list", "-buildvcs=false", "-export", "-json=ImportPath,Name,Export,Module", "./...")
	list.Dir = source
	listing, err := proc.Output(netlab.Local(), list)
	if err != nil {
		return err
	}
	for decoder := json.NewDecoder(strings.NewReader(listing)); decoder.More(); {
		var listed struct {
			ImportPath, Name, Export string
			Module                   struct{ Path string }
		}
		if err := decoder.Decode(&listed); err != nil {
			return err
		}
		if listed.Name == "main" || listed.Export == "" || slices.Contains(strings.Split(listed.ImportPath, "/"), "internal") {
			continue
		}
		openExport := func(string) (io.ReadCloser, error) { return os.Open(listed.Export) }
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", openExport).Import(listed.ImportPath)
		if err != nil {
			return err
		}
		walker := typeWalker{surface: s, module: listed.Module.Path}
		for _, name := range pkg.Scope().Names() {
			declared, isType := pkg.Scope().Lookup(name).(*types.TypeName)
			if isType && declared.Exported() && hasJSONTags(declared.Type()) {
				walker.add(fmt.Sprintf("JSON of %s.%s: $", strings.TrimPrefix(pkg.Path(), walker.module+"/"), name), declared.Type())
			}
		}
	}
	return nil
}

func hasJSONTags(t types.Type) bool {
	fields, isStruct := t.Underlying().(*types.Struct)
	for i := 0; isStruct && i < fields.NumFields(); i++ {
		if _, tagged := reflect.StructTag(fields.Tag(i)).Lookup("json"); tagged {
			return true
		}
	}
	return false
}

// typeWalker follows a type as encoding/json does. It never records the name of one of the module's types, so those may be renamed.
type typeWalker struct {
	surface Surface
	module  string
	// enclosing are the named types that the walk is inside of.
	enclosing []*types.Named
}

func (w typeWalker) add(path string, t types.Type) {
	if named, isNamed := types.Unalias(t).(*types.Named); isNamed {
		methods := types.NewMethodSet(types.NewPointer(named))
		switch {
		case named.Obj().Pkg() == nil || !strings.HasPrefix(named.Obj().Pkg().Path(), w.module):
			w.surface[path+", type "+named.String()] = ""
			return
		case methods.Lookup(nil, "MarshalJSON") != nil || methods.Lookup(nil, "MarshalText") != nil:
			w.surface[path+", own encoding"] = ""
			return
		case slices.Contains(w.enclosing, named):
			w.surface[path] = "recursive"
			return
		}
		w.enclosing = append(slices.Clip(w.enclosing), named)
	}
	switch t := t.Underlying().(type) {
	case *types.Pointer:
		w.add(path, t.Elem())
	case *types.Slice:
		w.add(path+"[]", t.Elem())
	case *types.Array:
		w.add(path+"[]", t.Elem())
	case *types.Map:
		w.add(path+".*", t.Elem())
	case *types.Struct:
		for i := range t.NumFields() {
			w.addField(path, t.Field(i), reflect.StructTag(t.Tag(i)).Get("json"))
		}
	default:
		w.surface[path] = t.String()
	}
}

func (w typeWalker) addField(path string, field *types.Var, tag string) {
	name, options, _ := strings.Cut(tag, ",")
	if field.Embedded() && name == "" {
		w.add(path, field.Type())
		return
	}
	if !field.Exported() || tag == "-" {
		return
	}
	path += "." + cmp.Or(name, field.Name())
	if !strings.Contains(options, "omit") {
		w.surface[path+", always present"] = ""
	}
	if strings.Contains(options, "string") {
		w.surface[path] = "quoted " + field.Type().Underlying().String()
		return
	}
	w.add(path, field.Type())
}
