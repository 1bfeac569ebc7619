{{- with .Values.ingress }}
{{- if .enabled }}
{{- $annotations := dict }}
{{- range $key, $value := dict "read-timeout" "3600" "send-timeout" "3600" "buffering" "off" "body-size" "16m" }}
{{- $_ := set $annotations (print "nginx.ingress.kubernetes.io/proxy-" $key) $value }}
{{- end }}
{{- if eq (include "baton.scheme" $) "https" }}
{{- $_ := set $annotations "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "baton.metadata" (list $ "router") | nindent 2 }}
  annotations: {{ mergeOverwrite $annotations .annotations | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: {{ include "baton.publicPath" $ | quote }}
            pathType: Prefix
            backend:
              service: {name: {{ include "baton.name" $ }}-router, port: {name: http}}
{{- end }}
{{- end }}
