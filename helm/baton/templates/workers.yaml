{{- $name := include "baton.name" . }}
{{- $workers := .Values.workers }}
{{- $store := .Values.store }}
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" (list . "workers") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "baton.workers" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051}
{{- range $role, $pool := pick .Values "prefill" "decode" }}
{{- $flags := dict "host" "0.0.0.0" "port" 50051 "http-port" 9090 "device" $.Values.device }}
{{- range $flag, $size := dict "tensor-parallel-size" $pool.tensorParallelSize "pipeline-parallel-size" $pool.pipelineParallelSize }}
{{- if gt (int $size) 1 }}{{ $_ := set $flags $flag $size }}{{ end }}
{{- end }}
{{- $resources := deepCopy $pool.resources }}
{{- if eq $.Values.device "cuda" }}
{{- $resources = merge $resources (dict "limits" (dict $.Values.gpuResource (include "baton.gpus" $pool))) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list $ $role) | nindent 2 }}
spec:
  # No `replicas`: it belongs to `kubectl scale` or the autoscaler, and a hook sets the first count.
  selector:
    matchLabels: {{- include "baton.component" (list $ $role) | nindent 6 }}
  # An old pod goes first, so that a rollout needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: {{ add $workers.startupSeconds $workers.standInSeconds 60 }}
  template:
    metadata:
      labels:
        {{- include "baton.workers" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $role }}
      annotations: {{ toJson $pool.podAnnotations }}
    spec:
      {{- include "baton.pod" (list $ $pool) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $workers.standInSeconds 60 }}
      containers:
        - name: {{ $role }}
          {{- include "baton.container" (list $ (ternary "worker" "worker-cpu" (eq $.Values.device "cuda"))) | nindent 10 }}
          command: [baton, {{ $role }}]
          args:
            {{- include "baton.modelFlags" $ | trim | nindent 12 }}
            {{- include "baton.flags" (mergeOverwrite $flags (deepCopy $workers.flags) $pool.flags) | trim | nindent 12 }}
          env:
            {{- include "baton.modelEnv" $ | nindent 12 }}
            - name: BATON_WORKER_ID
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: BATON_KV_PORT, value: "9500"}
            {{- if eq $store.type "kvstore" }}
            {{- include "baton.fromSecret" (list "KVSTORE_SECRET" (include "baton.secret" $) "kvstore-secret") | nindent 12 }}
            - {name: BATON_KV, value: "baton://:$(KVSTORE_SECRET)@{{ $name }}-kvstore:9400"}
            {{- else if eq $store.type "volume" }}
            - {name: BATON_KV, value: "file:///kv?max_size={{ int $store.maxSizeGiB }}GiB"}
            {{- else if $store.url }}
            - {name: BATON_KV, value: {{ include "baton.literal" $store.url }}}
            {{- else }}
            {{- include "baton.fromSecret" (list "BATON_KV" $store.urlSecret "url") | nindent 12 }}
            {{- end }}
            {{- range $pool.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 9090}
            - {name: kv, containerPort: 9500}
          # The answer does not come from the step loop, so a saturated worker passes. A stuck one fails.
          startupProbe: {grpc: {port: 50051}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: {{ div $workers.startupSeconds 2 }}}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50051}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          {{- if $workers.standInSeconds }}
          lifecycle:
            preStop:
              exec:
                command: [python, -m, baton_cli.pod.stand_in, {{ include "baton.url" $ | quote }}, "{{ int $workers.standInSeconds }}"]
          {{- end }}
          resources: {{ toJson $resources }}
          volumeMounts:
            {{- include "baton.modelMounts" $ | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
            {{- if eq $store.type "volume" }}
            - {name: kv, mountPath: /kv}
            {{- end }}
      volumes:
        {{- include "baton.modelVolumes" $ | nindent 8 }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $workers.shmSize }}}}
        {{- if eq $store.type "volume" }}
        - {name: kv, persistentVolumeClaim: {claimName: {{ quote $store.existingClaim }}}}
        {{- end }}
{{- end }}
