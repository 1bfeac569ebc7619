{{- define "baton.monitoring" -}}
{{- /* Nothing of the chart's selects these objects, so a Prometheus may ask for any label. */}}
{{- $metadata := include "baton.metadata" . | fromYaml -}}
name: {{ $metadata.name }}
namespace: {{ quote $metadata.namespace }}
labels:
  {{- range $label, $value := mergeOverwrite $metadata.labels (first .).Values.monitoring.labels }}
  {{ quote $label }}: {{ quote $value }}
  {{- end }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "baton.monitoring" (list . "pods") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      {{- $tls := eq (include "baton.scheme" .) "https" }}
      {{- if $tls }}
      # A pod is scraped by its address, which its certificate does not name.
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
      relabelings:
        {{- if $tls }}
        - {action: replace, targetLabel: __scheme__, replacement: https, sourceLabels: [__meta_kubernetes_pod_container_name], regex: router}
        {{- end }}
        - {action: replace, targetLabel: job, replacement: {{ include "baton.job" . | quote }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "baton.monitoring" (list . "alerts") | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="baton"` (printf "job=%q" (include "baton.job" .)) | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.monitoring" (list . "dashboards") | nindent 2 }}
    grafana_dashboard: "1"
data: {{- (.Files.Glob "files/dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
