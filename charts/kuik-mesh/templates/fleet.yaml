{{- /* The controller's flags. */ -}}
{{- define "kuik.fleetArgs" -}}
{{- with .Values.fleet.hub }}{{ if .enabled }}
- --hub-listen=:{{ .port }}
- --hub-heartbeat={{ .heartbeat }}
{{- range .namespaces }}
- --hub-namespace={{ . }}
{{- end }}
{{- end }}{{ end }}
{{- with .Values.fleet.member }}{{ if .hub }}
- {{ printf "--member-hub=%s" .hub | quote }}
- --member-name={{ required "fleet.member.hub needs fleet.member.name, this cluster's name on the hub" .name }}
- --member-mode={{ .mode }}
{{- range $key, $value := .labels }}
- {{ printf "--member-label=%s=%s" $key $value | toJson }}
{{- end }}
{{- range .allowedImages }}
{{- $_ := mustRegexMatch . "each of fleet.member.allowedImages must be a regular expression" }}
- {{ printf "--member-allow-image=%s" . | replace "$" "$$" | toJson }}
{{- end }}
{{- range .allowedNamespaces }}
- --member-allow-namespace={{ . }}
{{- end }}
{{- end }}{{ end }}
{{- end -}}

{{- define "kuik.fleetEnv" -}}
{{- with .Values.fleet.proxy }}
- {name: HTTPS_PROXY, value: {{ replace "$" "$$" . | toJson }}}
- {name: NO_PROXY, value: "$(KUBERNETES_SERVICE_HOST)"}
{{- end }}
{{- end -}}

{{- $name := include "kuik.name" . -}}
{{- $hub := .Values.fleet.hub -}}
{{- $member := .Values.fleet.member -}}
{{- $pulls := and $member.hub (eq $member.mode "Pull") -}}
{{- if and $hub.enabled (has (int $hub.port) (list (int .Values.ports.webhook) (int .Values.controller.healthPort) (int .Values.controller.metricsPort))) -}}
  {{- fail "fleet.hub.port is also the controller's webhook, health or metrics port; change one" -}}
{{- end -}}
{{- if and (or $member.token $member.name) (not $member.hub) -}}
  {{- fail "fleet.member.name and fleet.member.token need fleet.member.hub, the hub's HOST:PORT" -}}
{{- end -}}

{{- if $hub.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-hub
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "kuik.labels" (list $ "controller") | nindent 4 }}
  annotations: {{ toJson $hub.service.annotations }}
spec:
  type: {{ $hub.service.type }}
  {{- with $hub.service.sourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{- include "kuik.selector" (list $ "controller") | nindent 4 }}
  ports:
    - {name: tls, port: {{ $hub.service.port }}, targetPort: {{ $hub.port }}}
{{- end }}

{{- if or $hub.enabled $pulls }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-fleet
  labels: {{- include "kuik.labels" (list $ "controller") | nindent 4 }}
rules:
  {{- if $hub.enabled }}
  # Admitting members, and recording what they report.
  - {apiGroups: [kuik-mesh.io], resources: [memberclusters], verbs: [get, list, watch, create, update]}
  - {apiGroups: [kuik-mesh.io], resources: [memberclusters/status], verbs: [patch]}
  {{- end }}
  {{- if $pulls }}
  # Keeping the sets that the hub has placed here.
  - {apiGroups: [kuik-mesh.io], resources: [imagesets], verbs: [create, update, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-fleet
  labels: {{- include "kuik.labels" (list $ "controller") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-fleet}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-controller, namespace: {{ quote .Release.Namespace }}}
{{- end }}

{{- with $member.token }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-fleet-token
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "kuik.labels" (list $ "controller") | nindent 4 }}
data:
  token: {{ b64enc . }}
{{- end }}
