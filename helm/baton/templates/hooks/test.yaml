{{- /* `helm template` renders a test too, and whatever applies the result would run it too early. */}}
{{- if not .Values.gitops }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" (list . "test") | nindent 2 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "baton.hookPod" . | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "baton.container" (list . "slim" .Values.router) | nindent 6 }}
      command: [python, -m, baton_cli.pod.smoke, {{ include "baton.url" . | quote }}]
      {{- with include "baton.apiKey" . }}
      env: {{- trim . | nindent 8 }}
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: "1", memory: 256Mi}
{{- end }}
