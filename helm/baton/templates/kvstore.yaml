{{- if eq .Values.store.type "kvstore" }}
{{- $kvstore := .Values.kvstore }}
{{- $flags := dict "host" "0.0.0.0" "port" 9400 "http-port" 9401 "memory-size" (printf "%dGiB" (int $kvstore.memoryGiB)) }}
{{- $diskGiB := int ($kvstore.disk).sizeGiB }}
{{- /* The file system keeps some of a volume for itself. */}}
{{- if $diskGiB }}{{ $flags = merge $flags (dict "disk-path" "/disk/blocks" "disk-size" (printf "%dMiB" (mul $diskGiB 920))) }}{{ end }}
{{- $memory := dict "requests" (dict "memory" (printf "%dMi" (add (mul $kvstore.memoryGiB 1024) 256))) }}
{{- /* With a limit of its own, Kubernetes takes that for the request too. */}}
{{- if hasKey ($kvstore.resources.limits | default dict) "memory" }}{{ $memory = dict }}{{ end }}
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" (list . "kvstore") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "baton.component" (list . "kvstore") | nindent 4 }}
  ports:
    - {name: blocks, port: 9400}
---
# A replica's place in the workers' ring follows from its host name, which a StatefulSet keeps.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "baton.metadata" (list . "kvstore") | nindent 2 }}
spec:
  replicas: {{ int $kvstore.replicas }}
  serviceName: {{ include "baton.name" . }}-kvstore
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "baton.component" (list . "kvstore") | nindent 6 }}
  template:
    {{- include "baton.podTemplate" (list . "kvstore") | nindent 4 }}
      automountServiceAccountToken: false
      containers:
        - name: kvstore
          {{- include "baton.container" (list . "slim" $kvstore) | nindent 10 }}
          command: [baton, kvstore]
          args: {{- include "baton.flags" (mergeOverwrite $flags $kvstore.flags) | trim | nindent 12 }}
          env:
            {{- include "baton.fromSecret" (list "BATON_SECRET" (include "baton.secret" .) "kvstore-secret") | nindent 12 }}
            {{- range $kvstore.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: blocks, containerPort: 9400}
            - {name: http, containerPort: 9401}
          startupProbe: {httpGet: {path: /health, port: 9401}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /health, port: 9401}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: 9401}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          resources: {{ merge (deepCopy $kvstore.resources) $memory | toJson }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $diskGiB }}
            - {name: disk, mountPath: /disk}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
  {{- if $diskGiB }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: disk}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $kvstore.disk.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ $diskGiB }}Gi}}
  {{- end }}
{{- end }}
