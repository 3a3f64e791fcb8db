{{/*
The peers' --cluster-id. Peers with different ids do not meet, so an upgrade never makes one up or changes it,
and a mesh that reaches beyond the cluster gets none unasked. helm template cannot look anything up, and gives none.
*/}}
{{- define "kuik.clusterID" -}}
{{- if .Values.peer.clusterID -}}
  {{- .Values.peer.clusterID -}}
{{- else if not .Values.peer.join -}}
  {{- if .Release.IsInstall -}}
    {{- dig "metadata" "uid" "" (lookup "v1" "Namespace" "" "kube-system") -}}
  {{- else -}}
    {{- $running := lookup "apps/v1" "DaemonSet" .Release.Namespace (printf "%s-peer" (include "kuik.name" .)) -}}
    {{- dig "metadata" "annotations" "kuik-mesh.io/cluster-id" "" $running -}}
  {{- end -}}
{{- end -}}
{{- end -}}
