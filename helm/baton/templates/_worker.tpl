{{/* This and the next take (list $ MODEL ROLE). What the values leave out follows the pod's GPUs and the model. */}}
{{- define "baton.workerResources" -}}
{{- $ := first . }}
{{- $model := index . 1 }}
{{- $pool := get $model.pools (last .) }}
{{- $resources := deepCopy $pool.resources }}
{{- $_ := set $resources "limits" ($resources.limits | default dict) }}
{{- $size := $model.modelSizeGiB | int }}
{{- $cores := mul 2 $pool.gpusPerPod }}
{{- $memory := add (mul 8 $pool.gpusPerPod) (ternary (div $size $pool.nnodes) 0 (eq $model.device "cpu")) }}
{{- /* A request may not pass a limit, and a template cannot compare quantities. */}}
{{- $requests := dict "cpu" (ternary "2" (toString $cores) (hasKey $resources.limits "cpu")) }}
{{- $_ = set $requests "memory" (printf "%dGi" (ternary 8 $memory (hasKey $resources.limits "memory"))) }}
{{- $downloads := not (or $.Values.cache.existingClaim $.Values.cache.hostPath (isAbs $model.model)) }}
{{- if and $size $downloads (not (hasKey $resources.limits "ephemeral-storage")) }}
{{- $_ = set $requests "ephemeral-storage" (printf "%dGi" (add $size (div $size 10) 4)) }}
{{- end }}
{{- $limits := ternary (dict $model.gpuResource (toString $pool.gpusPerPod)) dict (eq $model.device "cuda") }}
{{- include "baton.withRequests" (list (merge $resources (dict "limits" $limits)) $requests) }}
{{- end }}

{{/* Takes (list RESOURCES DEFAULTS). A null asks for no default, and Kubernetes then requests the limit. */}}
{{- define "baton.withRequests" -}}
{{- $resources := deepCopy (first .) }}
{{- $given := dig "requests" dict $resources }}
{{- $requests := ternary dict (last .) (kindIs "invalid" $given) }}
{{- range $name, $amount := $given }}
{{- if kindIs "invalid" $amount }}{{ $_ := unset $requests $name }}{{ else }}{{ $_ := set $requests $name $amount }}{{ end }}
{{- end }}
{{- set $resources "requests" $requests | toJson }}
{{- end }}

{{- define "baton.workerPod" -}}
{{- $ := first . }}
{{- $model := index . 1 }}
{{- $role := last . }}
{{- $pool := get $model.pools $role }}
{{- $workers := $.Values.workers }}
{{- $store := $.Values.store }}
{{- $name := include "baton.name" $ }}
{{- $spansPods := gt (int $pool.nnodes) 1 }}
{{- $flags := dict "host" "0.0.0.0" "port" 50051 "http-port" 9090 "device" $model.device }}
{{- range $flag, $size := dict "tensor-parallel-size" $pool.tensorParallelSize "pipeline-parallel-size" $pool.pipelineParallelSize "nnodes" $pool.nnodes }}
{{- if gt (int $size) 1 }}{{ $_ := set $flags $flag $size }}{{ end }}
{{- end -}}
metadata:
  labels:
    {{- include "baton.workers" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $pool.component }}
    {{- include "baton.labels" (list $ $pool.podLabels) | indent 4 }}
  annotations: {{ toJson $pool.podAnnotations }}
spec:
  {{- include "baton.pod" (list $ $pool) | nindent 2 }}
  {{- include "baton.spread" (list $ $pool.component $pool.topologySpreadConstraints) | nindent 2 }}
  {{- with include "baton.workersAccount" $ }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $workers.standInSeconds 60 }}
  containers:
    - name: {{ $role }}
      {{- include "baton.container" (list $ (ternary "worker" "worker-cpu" (eq $model.device "cuda")) $pool) | nindent 6 }}
      {{- if $spansPods }}
      command: [python, -m, baton_cli.pod.host, {{ $name }}-workers, {{ $role }}]
      {{- else }}
      command: [baton, {{ $role }}]
      {{- end }}
      args:
        {{- include "baton.modelFlags" $model | trim | nindent 8 }}
        {{- include "baton.flags" (mergeOverwrite $flags (dig "workers" "flags" dict $model) $pool.flags) | trim | nindent 8 }}
      env:
        {{- include "baton.modelEnv" $ | nindent 8 }}
        - {name: BATON_WORKER_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        {{- if $spansPods }}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: POD_REVISION, valueFrom: {fieldRef: {fieldPath: "metadata.labels['controller-revision-hash']"}}}
        {{- end }}
        - {name: BATON_KV_PORT, value: "9500"}
        {{- if eq $store.type "kvstore" }}
        {{- include "baton.fromSecret" (list "KVSTORE_SECRET" (include "baton.secret" $) "kvstore-secret") | nindent 8 }}
        - {name: BATON_KV, value: "baton://:$(KVSTORE_SECRET)@{{ $name }}-kvstore:9400"}
        {{- else if eq $store.type "volume" }}
        - {name: BATON_KV, value: "file:///kv?max_size={{ int $store.maxSizeGiB }}GiB"}
        {{- else if $store.url }}
        - {name: BATON_KV, value: {{ include "baton.literal" $store.url }}}
        {{- else }}
        {{- include "baton.fromSecret" (list "BATON_KV" $store.urlSecret "url") | nindent 8 }}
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
      resources: {{ include "baton.workerResources" . }}
      volumeMounts:
        {{- include "baton.modelMounts" $ | nindent 8 }}
        - {name: shm, mountPath: /dev/shm}
        {{- if eq $store.type "volume" }}
        - {name: kv, mountPath: /kv}
        {{- end }}
        {{- if include "baton.source" $.Values.adapters }}
        - {name: adapters, mountPath: /adapters, readOnly: true}
        {{- end }}
  volumes:
    {{- include "baton.modelVolumes" $ | nindent 4 }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ ($model.workers).shmSize | default (printf "%dGi" (mul 2 $pool.gpusPerPod)) | quote }}}}
    {{- if eq $store.type "volume" }}
    - {name: kv, persistentVolumeClaim: {claimName: {{ quote $store.existingClaim }}}}
    {{- end }}
    {{- with include "baton.source" $.Values.adapters }}
    - {name: adapters, {{ . }}}
    {{- end }}
{{- end }}
