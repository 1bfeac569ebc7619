{{/*
The start of every name: the release's own, where that suits a Service and leaves room for a StatefulSet's suffixes.
*/}}
{{- define "baton.name" -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,39}$" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ regexReplaceAll "^([0-9])" .Release.Name "r${1}" | replace "." "-" | trunc 31 }}-{{ sha256sum .Release.Name | trunc 8 }}
{{- end -}}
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

{{/* Takes (list $ SUFFIX). It ends with the labels, so that more can follow. */}}
{{- define "baton.metadata" -}}
{{- $ := first . -}}
name: {{ include "baton.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "baton.selector" $ | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service | quote }}
{{- end }}

{{- define "baton.secret" -}}
{{ .Values.existingSecret | default (printf "%s-keys" (include "baton.name" .)) }}
{{- end }}

{{/* As a JSON list. */}}
{{- define "baton.modelNames" -}}
{{- $names := .Values.servedModelName | default .Values.model -}}
{{ ternary (list $names) $names (kindIs "string" $names) | toJson }}
{{- end }}

{{- define "baton.scheme" -}}
{{ ternary "http" "https" (empty (get .Values.router.flags "ssl-certfile")) }}
{{- end }}

{{- define "baton.publicPath" -}}
{{ printf "/%s/v1" (get .Values.router.flags "root-path") | clean }}
{{- end }}

{{- define "baton.url" -}}
{{ include "baton.scheme" . }}://{{ include "baton.name" . }}-router:8000
{{- end }}

{{/* Prometheus's `job` label, by which the dashboards and the alerts tell fleets apart. */}}
{{- define "baton.job" -}}
{{ .Release.Namespace }}/{{ include "baton.name" . }}
{{- end }}

{{/* Takes a pool's values. */}}
{{- define "baton.gpus" -}}
{{ mul .tensorParallelSize .pipelineParallelSize }}
{{- end }}
