{{/* Takes a name. It is kept if it suits a Service and leaves room for a StatefulSet's suffixes. */}}
{{- define "baton.shortened" -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,39}$" . -}}
{{ . }}
{{- else -}}
{{ regexReplaceAll "^([0-9])" . "r${1}" | replace "." "-" | trunc 31 }}-{{ sha256sum . | trunc 8 }}
{{- end -}}
{{- end }}

{{/* The start of every name. */}}
{{- define "baton.name" -}}
{{ include "baton.shortened" .Release.Name }}
{{- end }}

{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "baton.component" -}}
{{ include "baton.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "baton.workers" -}}
{{ include "baton.selector" . }}
baton/worker: "true"
{{- end }}

{{/* The operator's own labels. Takes (list $ MORE). */}}
{{- define "baton.labels" -}}
{{- range $label, $value := mergeOverwrite dict ((first .).Values.commonLabels | default dict) (last . | default dict) }}
{{- if regexMatch "^(app.kubernetes.io/(name|instance|component|version|managed-by)|baton/worker)$" $label }}
{{- fail (printf "The chart sets the label %s itself. Leave it out of commonLabels and podLabels." $label) }}
{{- end }}
{{ quote $label }}: {{ quote $value }}
{{- end }}
{{- end }}

{{/* Takes (list $ NAME), or (list $ NAME LABELS). It ends with the labels, so that more can follow. */}}
{{- define "baton.named" -}}
{{- $ := first . -}}
name: {{ index . 1 }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "baton.selector" $ | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service | quote }}
  {{- include "baton.labels" (list $ (slice . 2 | first)) | indent 2 }}
{{- end }}

{{/* The same, for a SUFFIX to the release's name. */}}
{{- define "baton.metadata" -}}
{{ include "baton.named" (concat (list (first .) (printf "%s-%s" (include "baton.name" (first .)) (index . 1))) (slice . 2)) }}
{{- end }}

{{- define "baton.routerAccount" -}}
{{ (.Values.router.serviceAccount).name | default (printf "%s-router" (include "baton.name" .)) }}
{{- end }}

{{/* Empty for the namespace's default account. */}}
{{- define "baton.workersAccount" -}}
{{- with .Values.workers.serviceAccount -}}
{{ .name | default (ternary "" (printf "%s-workers" (include "baton.name" $)) (empty .annotations)) }}
{{- end -}}
{{- end }}

{{- define "baton.secret" -}}
{{ .Values.existingSecret | default (printf "%s-keys" (include "baton.name" .)) }}
{{- end }}

{{- define "baton.scheme" -}}
{{ ternary "http" "https" (empty (get .Values.router.flags "ssl-certfile")) }}
{{- end }}

{{- define "baton.publicPath" -}}
{{ printf "/%s/v1" (get .Values.router.flags "root-path") | clean }}
{{- end }}

{{- define "baton.port" -}}
{{ .Values.service.port | default 8000 }}
{{- end }}

{{- define "baton.url" -}}
{{ include "baton.scheme" . }}://{{ include "baton.name" . }}-router:{{ include "baton.port" . }}
{{- end }}

{{/* Prometheus's `job` label, by which the dashboards and the alerts tell fleets apart. */}}
{{- define "baton.job" -}}
{{ .Release.Namespace }}/{{ include "baton.name" . }}
{{- end }}
