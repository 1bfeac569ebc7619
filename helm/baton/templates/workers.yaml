{{- $workers := .Values.workers }}
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" (list . "workers") | nindent 2 }}
spec:
  clusterIP: None
  # The pods of one worker must find its first by name, before that can be ready.
  publishNotReadyAddresses: true
  selector: {{- include "baton.workers" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051}
{{- range $model := include "baton.models" . | fromJsonArray }}
{{- range $role, $pool := $model.pools }}
{{- $spansPods := gt (int $pool.nnodes) 1 }}
---
apiVersion: apps/v1
kind: {{ ternary "StatefulSet" "Deployment" $spansPods }}
metadata: {{- include "baton.named" (list $ $pool.name) | nindent 2 }}
spec:
  {{- /* Otherwise it belongs to `kubectl scale` or the autoscaler, and an upgrade would fight them for it. */}}
  {{- if eq $pool.countFrom "values" }}
  replicas: {{ mul $pool.replicas $pool.nnodes }}
  {{- end }}
  selector:
    matchLabels: {{- include "baton.component" (list $ $pool.component) | nindent 6 }}
  {{- if $spansPods }}
  serviceName: {{ include "baton.name" $ }}-workers
  podManagementPolicy: Parallel
  {{- else }}
  {{- /* By default an old pod goes first, so that a rollout needs no spare GPU. */}}
  strategy: {{ $pool.strategy | default (dict "rollingUpdate" (dict "maxSurge" 0 "maxUnavailable" 1)) | toJson }}
  progressDeadlineSeconds: {{ add $workers.startupSeconds $workers.standInSeconds 60 }}
  {{- end }}
  template: {{- include "baton.workerPod" (list $ $model $role) | nindent 4 }}
{{- end }}
{{- end }}
