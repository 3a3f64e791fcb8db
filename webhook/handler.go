package webhook

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
)

const (
	// maxReviewSize fits the API server's largest object twice: old and new.
	maxReviewSize = 8 << 20
	// reviewTimeout leaves time to answer before the API server stops waiting.
	reviewTimeout = 1500 * time.Millisecond
)

// NewHandler returns the handler for admission reviews of pods, their bindings, and nodes.
//
// It does not use controller-runtime's admission.Webhook, which answers "not allowed" to a review that it cannot read and after
// a panic. This handler answers the first with an HTTP error, so that the webhook's failurePolicy admits the pod.
func NewHandler(cluster Cluster, log *slog.Logger) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxReviewSize)).Decode(&review); err != nil || review.Request == nil {
			http.Error(w, fmt.Sprintf("expected an AdmissionReview of at most %d bytes", maxReviewSize), http.StatusBadRequest)
			return
		}
		ctx, cancel := context.WithTimeout(r.Context(), reviewTimeout)
		defer cancel()
		response, err := admit(ctx, cluster, review.Request)
		if err != nil {
			log.Warn("admitting a pod unchanged", "namespace", review.Request.Namespace, "pod", review.Request.Name, "error", err)
		}
		w.Header().Set("Content-Type", "application/json")
		answer := admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: response}
		_ = json.NewEncoder(w).Encode(answer) // it fails only if the API server has stopped waiting
	})
}

// admit always returns a response that allows the request, even when it also returns an error.
func admit(ctx context.Context, cluster Cluster, request *admissionv1.AdmissionRequest) (*admissionv1.AdmissionResponse, error) {
	response := &admissionv1.AdmissionResponse{UID: request.UID, Allowed: true}
	policy := cluster.Policy()
	switch kind := request.Kind.Kind; {
	case policy == nil || request.Kind.Group != "":
		return response, nil
	case kind == "Binding":
		return response, bind(ctx, cluster, request)
	case kind == "Node" && request.Operation == admissionv1.Create:
		changes, err := taintNewNode(request)
		changes.addTo(response)
		return response, err
	case kind != "Pod":
		return response, nil
	}
	var pod, old corev1.Pod
	if err := json.Unmarshal(request.Object.Raw, &pod); err != nil {
		return response, fmt.Errorf("reading the pod: %w", err)
	}
	if request.Operation == admissionv1.Update {
		if err := json.Unmarshal(request.OldObject.Raw, &old); err != nil {
			return response, fmt.Errorf("reading the pod as it was: %w", err)
		}
	}
	a := admission{cluster: cluster, policy: policy, namespace: request.Namespace, pod: &pod, dryRun: isDryRun(request)}
	switch {
	case request.Operation == admissionv1.Create && request.SubResource == "":
		a.create(ctx)
	case request.Operation == admissionv1.Update && request.SubResource == "":
		a.update(ctx, &old)
	case request.Operation == admissionv1.Update && request.SubResource == "ephemeralcontainers":
		a.addEphemeral(ctx, &old)
	}
	response.Warnings = a.warnings
	a.patch.addTo(response)
	return response, nil
}

func isDryRun(request *admissionv1.AdmissionRequest) bool {
	return request.DryRun != nil && *request.DryRun
}

func (p patch) addTo(response *admissionv1.AdmissionResponse) {
	if len(p) > 0 {
		response.Patch = p.encode()
		response.PatchType = new(admissionv1.PatchTypeJSONPatch)
	}
}
