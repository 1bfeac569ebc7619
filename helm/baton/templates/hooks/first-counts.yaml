{{- $name := include "baton.name" . }}
{{- /* Also after an upgrade, in case the install never got this far. It acts once for each Deployment. */}}
{{- define "baton.hook" -}}
{{ include "baton.metadata" (list (first .) "counts") }}
annotations:
  helm.sh/hook: post-install,post-upgrade
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- $counts := dict }}
{{- range include "baton.pools" . | fromJsonArray }}
{{- if eq .countFrom "hook" }}{{ $_ := set $counts .name (int .replicas) }}{{ end }}
{{- end }}
{{- if $counts }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "baton.hook" (list . 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "baton.hook" (list . 0) | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [deployments], resourceNames: {{ keys $counts | sortAlpha | toJson }}, verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "baton.hook" (list . 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-counts}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-counts, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "baton.hook" (list . 2) | nindent 2 }}
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "baton.component" (list . "counts") | nindent 8 }}
        {{- include "baton.labels" (list . nil) | indent 8 }}
    spec:
      {{- include "baton.hookPod" . | nindent 6 }}
      serviceAccountName: {{ $name }}-counts
      restartPolicy: Never
      containers:
        - name: counts
          {{- include "baton.container" (list . "slim" .Values.router) | nindent 10 }}
          command: [python, -m, baton_cli.pod.first_counts]
          args:
            {{- range $pool, $count := $counts }}
            - {{ $pool }}={{ $count }}
            {{- end }}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: "1", memory: 256Mi}
{{- end }}
