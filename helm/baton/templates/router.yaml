{{- $name := include "baton.name" . }}
{{- $router := .Values.router }}
{{- $scheme := include "baton.scheme" . }}
{{- $flags := dict "host" "0.0.0.0" "port" 8000 "drain-seconds" 30 "workers" (printf "k8s:%s-workers:50051" $name) }}
{{- $flags = mergeOverwrite $flags (dict "target-ttft" .Values.targets.ttft "target-tpot" .Values.targets.tpot) $router.flags }}
{{- with .Values.autoscaler }}
{{- if .enabled }}
{{- $flags = merge $flags (dict "autoscale" true "scale-deployments" $name "gpu-budget" .gpuBudget "autoscale-period" .periodSeconds) }}
{{- $flags = merge $flags (dict "scale-down-delay" .scaleDownDelaySeconds "manual-hold" .manualHoldSeconds) }}
{{- range $role, $pool := pick $.Values "prefill" "decode" }}
{{- $_ := set $flags (printf "min-%s" $role) $pool.minReplicas }}
{{- $_ = set $flags (printf "max-%s" $role) $pool.maxReplicas }}
{{- $_ = set $flags (printf "%s-gpus" $role) (include "baton.gpus" $pool) }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . "router") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "baton.component" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list . "router") | nindent 2 }}
spec:
  replicas: {{ int $router.replicas }}
  selector:
    matchLabels: {{- include "baton.component" (list . "router") | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A router is ready once a worker is.
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds .Values.workers.standInSeconds 60 }}
  template:
    metadata:
      labels: {{- include "baton.component" (list . "router") | nindent 8 }}
      annotations: {{ toJson $router.podAnnotations }}
    spec:
      {{- include "baton.pod" (list . $router) | nindent 6 }}
      {{- include "baton.spread" (list . "router") | nindent 6 }}
      serviceAccountName: {{ $name }}-router
      terminationGracePeriodSeconds: {{ add (get $flags "drain-seconds") 15 }}
      containers:
        - name: router
          {{- include "baton.container" (list . "slim") | nindent 10 }}
          command: [baton, router]
          args:
            {{- include "baton.modelFlags" . | trim | nindent 12 }}
            {{- include "baton.flags" $flags | trim | nindent 12 }}
          env:
            {{- include "baton.modelEnv" . | nindent 12 }}
            {{- range $router.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: {httpGet: {path: /health, port: 8000, scheme: {{ upper $scheme }}}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /ready, port: 8000, scheme: {{ upper $scheme }}}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 5}
          livenessProbe: {httpGet: {path: /health, port: 8000, scheme: {{ upper $scheme }}}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            # It goes on listening until the proxies have heard that it is leaving.
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson $router.resources }}
          volumeMounts: {{- include "baton.modelMounts" . | nindent 12 }}
      volumes: {{- include "baton.modelVolumes" . | nindent 8 }}
