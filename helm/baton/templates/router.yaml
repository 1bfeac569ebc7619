{{- $name := include "baton.name" . }}
{{- $router := .Values.router }}
{{- $scheme := include "baton.scheme" . }}
{{- $flags := dict "host" "0.0.0.0" "port" 8000 "drain-seconds" 30 "workers" (printf "k8s:%s-workers:50051" $name) }}
{{- $flags = mergeOverwrite $flags (dict "target-ttft" .Values.targets.ttft "target-tpot" .Values.targets.tpot) $router.flags }}
{{- $models := include "baton.models" . | fromJsonArray }}
{{- $first := first $models }}
{{- with .Values.autoscaler }}
{{- $times := dict "autoscale-period" .periodSeconds "scale-down-delay" .scaleDownDelaySeconds "manual-hold" .manualHoldSeconds }}
{{- range $models }}{{ if (.autoscaler).enabled }}{{ $flags = merge $flags $times }}{{ end }}{{ end }}
{{- end }}
{{- $flags = mergeOverwrite $flags (include "baton.scalingFlags" $first | fromJson) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . "router") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "baton.component" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ include "baton.port" . }}, targetPort: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list . "router") | nindent 2 }}
spec:
  replicas: {{ int $router.replicas }}
  selector:
    matchLabels: {{- include "baton.component" (list . "router") | nindent 6 }}
  strategy: {{ $router.strategy | default (dict "rollingUpdate" (dict "maxSurge" 1 "maxUnavailable" 0)) | toJson }}
  # A router is ready once a worker is.
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds .Values.workers.standInSeconds 60 }}
  template:
    {{- include "baton.podTemplate" (list . "router") | nindent 4 }}
      serviceAccountName: {{ include "baton.routerAccount" . | quote }}
      terminationGracePeriodSeconds: {{ add (get $flags "drain-seconds") 15 }}
      containers:
        - name: router
          {{- include "baton.container" (list . "slim" $router) | nindent 10 }}
          command: [baton, router]
          args:
            {{- include "baton.modelFlags" $first | trim | nindent 12 }}
            {{- include "baton.flags" $flags | trim | nindent 12 }}
            {{- range rest $models }}
            {{- $own := dict "served-model-name" (include "baton.modelNames" . | fromJsonArray) }}
            {{- $own = merge $own (include "baton.modelChoice" . | fromJson) (include "baton.scalingFlags" . | fromJson) }}
            {{- range $flag, $value := (.router).flags }}{{ $_ := set $own $flag $value }}{{ end }}
            {{- include "baton.flags" (dict "models" $own) | trim | nindent 12 }}
            {{- end }}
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
          {{- /* A request may not pass a limit, and a template cannot compare quantities. */}}
          {{- $memory := ternary "512Mi" "1Gi" (hasKey ($router.resources.limits | default dict) "memory") }}
          resources: {{ include "baton.withRequests" (list $router.resources (ternary (dict "memory" $memory) dict (hasKey $router.resources "requests"))) }}
          volumeMounts: {{- include "baton.modelMounts" . | nindent 12 }}
      volumes: {{- include "baton.modelVolumes" . | nindent 8 }}
