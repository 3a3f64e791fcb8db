package v1alpha1

import (
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
)

// Deep copies are generated for every type except the objects and lists in this file. Those have a DeepCopyInto that
// is promoted from their metadata and is part of the released API, and a generated one would change its signature.
// The struct literals have no field names, so that adding a field to one of these types is a compile error here.

// DeepCopy returns a copy that shares no memory with c.
func (c *CachedImage) DeepCopy() *CachedImage {
	return &CachedImage{c.TypeMeta, *c.ObjectMeta.DeepCopy(), *c.Spec.DeepCopy(), *c.Status.DeepCopy()}
}

// DeepCopy returns a copy that shares no memory with s.
func (s *ImageSet) DeepCopy() *ImageSet {
	return &ImageSet{s.TypeMeta, *s.ObjectMeta.DeepCopy(), *s.Spec.DeepCopy(), *s.Status.DeepCopy()}
}

// DeepCopy returns a copy that shares no memory with m.
func (m *MemberCluster) DeepCopy() *MemberCluster {
	return &MemberCluster{m.TypeMeta, *m.ObjectMeta.DeepCopy(), *m.Spec.DeepCopy(), *m.Status.DeepCopy()}
}

// DeepCopyObject implements runtime.Object.
func (c *CachedImage) DeepCopyObject() runtime.Object { return c.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (s *ImageSet) DeepCopyObject() runtime.Object { return s.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (m *MemberCluster) DeepCopyObject() runtime.Object { return m.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (l *CachedImageList) DeepCopyObject() runtime.Object {
	return &CachedImageList{l.TypeMeta, *l.DeepCopy(), copyItems(l.Items, (*CachedImage).DeepCopy)}
}

// DeepCopyObject implements runtime.Object.
func (l *ImageSetList) DeepCopyObject() runtime.Object {
	return &ImageSetList{l.TypeMeta, *l.DeepCopy(), copyItems(l.Items, (*ImageSet).DeepCopy)}
}

// DeepCopyObject implements runtime.Object.
func (l *MemberClusterList) DeepCopyObject() runtime.Object {
	return &MemberClusterList{l.TypeMeta, *l.DeepCopy(), copyItems(l.Items, (*MemberCluster).DeepCopy)}
}

func copyItems[Item any](items []Item, deepCopy func(*Item) *Item) []Item {
	copied := slices.Clone(items)
	for i := range items {
		copied[i] = *deepCopy(&items[i])
	}
	return copied
}
