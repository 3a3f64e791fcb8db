{{- if and .Values.install.awaitRewriting (include "kuik.rewriting" .) .Values.controller.replicas }}
{{- /* It creates a pod as a dry run, which needs the same right as a real one. */}}
{{- $rules := dict "Role" (list (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "create"))) }}
{{- include "kuik.hook" (dict "root" $ "component" "await" "hook" "post-install" "args" (list "await" (printf "--image=%s" (include "kuik.image" .))) "retries" 0 "deadline" 600 "rules" $rules) }}
{{- end }}

{{- if .Values.uninstall.cleanup }}
{{- /* After the delete, so that it blocks nothing and no controller makes the derived pull secrets again. */}}
{{- $args := list "cleanup" }}
{{- /* Derived pull secrets are in every namespace. */}}
{{- $rules := dict "ClusterRole" (list (dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "list" "delete"))) }}
{{- /* Any node may have the start-up taint. */}}
{{- $_ := set $rules "ClusterRole" (append $rules.ClusterRole (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "get" "list" "patch"))) }}
{{- if .Values.uninstall.removeData }}
  {{- $args = concat $args (list "--remove-data" (printf "--image=%s" (include "kuik.image" .)) (printf "--data-path=%s" .Values.peer.dataPath)) }}
  {{- range .Values.image.pullSecrets }}
    {{- $args = append $args (printf "--image-pull-secret=%s" .) }}
  {{- end }}
  {{- /* It starts one Job for each node. */}}
  {{- $_ := set $rules "Role" (list (dict "apiGroups" (list "batch") "resources" (list "jobs") "verbs" (list "create"))) }}
{{- end }}
{{- include "kuik.hook" (dict "root" $ "component" "cleanup" "hook" "post-delete" "args" $args "retries" 2 "deadline" 120 "rules" $rules) }}
{{- end }}
