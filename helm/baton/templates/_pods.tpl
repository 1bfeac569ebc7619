{{/* A string for a container's args or env, where Kubernetes would expand $(NAME). */}}
{{- define "baton.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* A list of --name=value from a map. Printed plainly, a large number would get an exponent, so it goes as JSON. */}}
{{- define "baton.flags" -}}
{{- range $name, $value := . }}
{{- if not (kindIs "invalid" $value) }}
- {{ include "baton.literal" (printf "--%s=%s" $name (ternary (toString $value) (toJson $value) (kindIs "string" $value))) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "baton.modelFlags" -}}
{{- $flags := dict "model" .Values.model "revision" .Values.revision "hf-overrides" .Values.hfOverrides }}
{{- range $name, $value := merge $flags (dict "tokenizer" .Values.tokenizer "tokenizer-revision" .Values.tokenizerRevision) }}
{{- with $value }}{{ include "baton.flags" (dict $name .) }}{{ end }}
{{- end }}
{{- range include "baton.modelNames" . | fromJsonArray }}
{{- include "baton.flags" (dict "served-model-name" .) }}
{{- end }}
{{- end }}

{{/* What every pod's spec has. Takes (list $ VALUES), with a component's values. */}}
{{- define "baton.pod" -}}
{{- $ := first . -}}
enableServiceLinks: false
securityContext: {{ toJson $.Values.podSecurityContext }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with $value }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every container has. Takes (list $ IMAGE). */}}
{{- define "baton.container" -}}
{{- $ := first . -}}
image: {{ printf "%s/baton-%s:%s" (trimSuffix "/" $.Values.image.registry) (last .) ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list VARIABLE SECRET KEY). */}}
{{- define "baton.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end }}

{{- define "baton.apiKey" -}}
{{- if .Values.requireApiKey }}
{{ include "baton.fromSecret" (list "BATON_API_KEY" (include "baton.secret" .) "api-key") }}
{{- end }}
{{- end }}

{{/* This and the next two are for the pods that read the model. */}}
{{- define "baton.modelEnv" -}}
# The hub's client, Triton and Baton all keep their caches under HOME. torch wants a name for a user id that has none.
- {name: HOME, value: /cache}
- {name: USER, value: baton}
{{ include "baton.fromSecret" (list "BATON_WORKER_SECRET" (include "baton.secret" .) "worker-secret") }}
{{- include "baton.apiKey" . }}
{{- with .Values.hfTokenSecret }}
{{ include "baton.fromSecret" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- end }}

{{- define "baton.modelMounts" -}}
- {name: cache, mountPath: /cache}
- {name: tmp, mountPath: /tmp}
{{- range .Values.extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "baton.modelVolumes" -}}
- name: cache
  {{- with .Values.cache.existingClaim }}
  persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
- {name: tmp, emptyDir: {}}
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "baton.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "baton.component" . | nindent 8 }}
{{- end }}
