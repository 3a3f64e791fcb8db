package layout

import (
	"fmt"
	"go/ast"
	"go/types"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// instantiated returns "Request, Reply" if expr is one of the named generics with those two type arguments.
func instantiated(expr ast.Expr, names ...string) (arguments string, ok bool) {
	generic, ok := expr.(*ast.IndexListExpr)
	if !ok || len(generic.Indices) != 2 || !slices.Contains(names, types.ExprString(generic.X)) {
		return "", false
	}
	return types.ExprString(generic.Indices[0]) + ", " + types.ExprString(generic.Indices[1]), true
}

// methodName returns the source text of the Name in a mesh.Method literal.
func methodName(method *ast.CompositeLit) string {
	for _, element := range method.Elts {
		if field, ok := element.(*ast.KeyValueExpr); ok && types.ExprString(field.Key) == "Name" {
			return types.ExprString(field.Value)
		}
	}
	return ""
}

func TestEveryCallBetweenPeersHasGoldenBytes(t *testing.T) {
	var declared, checked []string
	for _, file := range sources(t) {
		if within(file.path, testSupport...) {
			continue // played peers repeat calls that other packages declare
		}
		describe := func(name, arguments string) string { return fmt.Sprintf("%s: %s [%s]", file.folder(), name, arguments) }
		ast.Inspect(file.syntax, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.CompositeLit:
				arguments, isMethod := instantiated(node.Type, "Method", "mesh.Method")
				// A method that takes another's Name is the same call with another timeout.
				if name := methodName(node); isMethod && !file.isTest() && !strings.HasSuffix(name, ".Name") {
					declared = append(declared, describe(name, arguments))
				}
			case *ast.CallExpr:
				if arguments, ok := instantiated(node.Fun, "golden.Call"); ok {
					checked = append(checked, describe(types.ExprString(node.Args[1]), arguments))
				}
			}
			return true
		})
	}
	require.NotEmpty(t, declared)
	for _, call := range declared {
		assert.True(t, slices.Contains(checked, call), "%s has no golden.Call in its package; see internal/golden/README.md", call)
	}
	for _, call := range checked {
		assert.True(t, slices.Contains(declared, call), "%s has golden bytes but no mesh.Method, and released peers still make that call", call)
	}
}
