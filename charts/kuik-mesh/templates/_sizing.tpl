{{- /* Takes a Kubernetes quantity, as a number or a string, and gives it in bytes. */ -}}
{{- define "kuik.bytes" -}}
{{- $text := toString . | trim -}}
{{- $number := regexFind `^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?` $text -}}
{{- $units := dict "" 1 "n" 1e-9 "u" 1e-6 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18
  "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "Ei" 0x1p60 -}}
{{- $unit := trimPrefix $number $text -}}
{{- if or (not $number) (not (hasKey $units $unit)) -}}
  {{- fail (printf "resources.limits.memory is %q, which is not a quantity; write it like 512Mi or 1G" $text) -}}
{{- end -}}
{{- mulf (float64 $number) (get $units $unit) | int64 -}}
{{- end -}}

{{- /*
Makes Go collect garbage harder near the limit, and not be killed. Takes resources.
A fifth of the limit is left for what Go does not count: the program's code, sockets and files being written.
*/ -}}
{{- define "kuik.memoryLimit" -}}
{{- with include "kuik.bytes" ((.limits).memory | default 0) | int64 -}}
- {name: GOMEMLIMIT, value: "{{ sub . (div . 5) }}"}
{{- end -}}
{{- end -}}

{{- /*
How many peers are upgraded at a time. Each restart is gossiped to every peer, so the number must not grow with the cluster.
Where the cluster cannot be read, as in helm template, 1% keeps to the same 50 up to Kubernetes' limit of 5,000 nodes.
*/ -}}
{{- define "kuik.maxSurge" -}}
{{- if eq (toString .Values.peer.maxSurge) "auto" -}}
  {{- $running := lookup "apps/v1" "DaemonSet" .Release.Namespace (printf "%s-peer" (include "kuik.name" .)) -}}
  {{- include "kuik.surgeAmong" ($running.status).desiredNumberScheduled -}}
{{- else -}}
  {{- toJson .Values.peer.maxSurge -}}
{{- end -}}
{{- end -}}

{{- /* Takes the number of nodes that have a peer, if it is known. */ -}}
{{- define "kuik.surgeAmong" -}}
{{- if not . -}}
"1%"
{{- else if le (int .) 500 -}}
"10%"
{{- else -}}
50
{{- end -}}
{{- end -}}
