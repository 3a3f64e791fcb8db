// Package oci has the two types that all its sub-packages share: a registry
// credential, and an error of the OCI distribution API.
package oci
