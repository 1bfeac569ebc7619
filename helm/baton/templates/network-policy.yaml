{{- if .Values.networkPolicy.enabled }}
{{- $pools := include "baton.pools" . | fromJsonArray }}
{{- $ranks := 1 }}
{{- range $pools }}{{ $ranks = max $ranks .gpusPerPod }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "workers") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.workers" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9090}]
    - ports: [{port: 50051}]
      from:
        - podSelector:
            matchLabels: {{- include "baton.component" (list . "router") | nindent 14 }}
    # Each rank of a worker serves its KV blocks on a port of its own.
    - ports:
        {{- range $rank := until (int $ranks) }}
        - port: {{ add 9500 $rank }}
        {{- end }}
      from:
        - podSelector:
            matchLabels: {{- include "baton.workers" . | nindent 14 }}
{{- range $pools }}
{{- if gt (int .nnodes) 1 }}
---
# The ranks of a worker listen on ports that gloo and NCCL choose.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.named" (list $ .name) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.component" (list $ .component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "baton.component" (list $ .component) | nindent 14 }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.component" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from:
        - podSelector:
            matchLabels: {{- include "baton.selector" $ | nindent 14 }}
        {{- range . }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
{{- if eq .Values.store.type "kvstore" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "kvstore") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.component" (list . "kvstore") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9401}]
    - ports: [{port: 9400}]
      from:
        - podSelector:
            matchLabels: {{- include "baton.workers" . | nindent 14 }}
{{- end }}
{{- end }}
