package pullsecrets

import (
	"context"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

type confirmer bool

func (c confirmer) Confirmed(context.Context, string, string) bool { return bool(c) }

// reconcileTwice stands for a change of the original, and for the change of the derived secret that follows.
func reconcileTwice(t *testing.T, m *Manager, confirmed bool) (last reconcile.Result) {
	for range 2 {
		var err error
		last, err = (&Reconciler{m, confirmer(confirmed)}).Reconcile(t.Context(), RequestsFor(t.Context(), pullSecret("regcred", ""))[0])
		require.NoError(t, err)
	}
	return last
}

func TestThePreviousCredentialStaysUntilTheNewOneIsConfirmed(t *testing.T) {
	m := newManager(t, pullSecret("regcred", entry("a.example", "first")+","+entry("b.example", "other")))
	_, err := m.Ensure(t.Context(), needOf(t, "regcred", "a.example/x", "b.example/x"))
	require.NoError(t, err)
	names := func() []string { return slices.Sorted(maps.Values(users(t, m))) }
	rotate := func(auths string) {
		require.NoError(t, m.Live.Update(t.Context(), pullSecret("regcred", auths)))
		reconcileTwice(t, m, false)
	}

	rotate(entry("a.example", "second") + "," + entry("b.example", "other"))
	assert.Equal(t, []string{"first", "other", "second"}, names())
	assert.Positive(t, reconcileTwice(t, m, false).RequeueAfter)

	rotate(entry("a.example", "third"))
	assert.Equal(t, []string{"first", "third"}, names(), "the second was never confirmed, and the other has no replacement")
	_, err = m.Ensure(t.Context(), needOf(t, "regcred", "a.example/y"))
	require.NoError(t, err)
	assert.Equal(t, []string{"first", "third"}, names(), "after an admission")

	assert.Zero(t, reconcileTwice(t, m, true))
	assert.Equal(t, []string{"third"}, names())

	rotate(entry("a.example", "fourth"))
	rotate(entry("a.example", "third"))
	assert.Contains(t, names(), "third")
	rotate("")
	assert.Empty(t, names())
}

func TestASecretThatIsDeletedAndMadeAgainKeepsNoCredential(t *testing.T) {
	original := pullSecret("regcred", entry("a.example", "first"))
	m := newManager(t, original)
	_, err := m.Ensure(t.Context(), needOf(t, "regcred", "a.example/x"))
	require.NoError(t, err)
	require.NoError(t, m.Live.Delete(t.Context(), original))
	again := pullSecret("regcred", entry("a.example", "second"))
	again.UID = "another"
	require.NoError(t, m.Live.Create(t.Context(), again))
	reconcileTwice(t, m, false)
	assert.Equal(t, map[string]string{"a.example/": "second"}, users(t, m))
}
