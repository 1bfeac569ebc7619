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
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "schedulerName" "initContainers" }}
{{- with $value }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The same for a hook, which is scheduled as the routers are. */}}
{{- define "baton.hookPod" -}}
{{ include "baton.pod" (list . (omit .Values.router "affinity" "initContainers")) }}
{{- end }}

{{/* What every container has. Takes (list $ IMAGE VALUES), with a component's values. */}}
{{- define "baton.container" -}}
{{- $ := first . -}}
{{- $image := $.Values.image }}
{{- $name := printf "%s/baton-%s:%s" (trimSuffix "/" $image.registry) (index . 1) ($image.tag | default $.Chart.AppVersion) }}
{{- $security := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
image: {{ list $name (get ($image.digests | default dict) (index . 1)) | compact | join "@" | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{ mergeOverwrite $security ((last .).securityContext | default dict) | toJson }}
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
{{- if include "baton.source" .Values.weights }}
- {name: weights, mountPath: /models, readOnly: true}
{{- end }}
{{- range .Values.extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "baton.modelVolumes" -}}
- {name: cache, {{ include "baton.source" .Values.cache | default "emptyDir: {}" }}}
{{- with include "baton.source" .Values.weights }}
- {name: weights, {{ . }}}
{{- end }}
- {name: tmp, emptyDir: {}}
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes values with existingClaim and hostPath. Gives a volume's source, or nothing. */}}
{{- define "baton.source" -}}
{{- with . -}}
{{- if .existingClaim -}}
persistentVolumeClaim: {claimName: {{ quote .existingClaim }}}
{{- else if .hostPath -}}
hostPath: {path: {{ quote .hostPath }}, type: Directory}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Takes (list $ COMPONENT CONSTRAINTS). One with no selector of its own is for that component's pods. */}}
{{- define "baton.spread" -}}
{{- $own := dict "labelSelector" (dict "matchLabels" (include "baton.component" (initial .) | fromYaml)) }}
{{- with last . -}}
topologySpreadConstraints:
  {{- range . }}
  - {{ ternary . (merge (deepCopy .) $own) (hasKey . "labelSelector") | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT), for the routers or the kvstore. By default they keep to different nodes. */}}
{{- define "baton.podTemplate" -}}
{{- $values := get (first .).Values (last .) }}
{{- $apart := list (dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway") -}}
metadata:
  labels:
    {{- include "baton.component" . | nindent 4 }}
    {{- include "baton.labels" (list (first .) $values.podLabels) | indent 4 }}
  annotations: {{ toJson $values.podAnnotations }}
spec:
  {{- include "baton.pod" (list (first .) $values) | nindent 2 }}
  {{- include "baton.spread" (append . ($values.topologySpreadConstraints | default $apart)) | nindent 2 }}
{{- end }}
