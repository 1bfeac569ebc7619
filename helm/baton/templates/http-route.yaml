{{- with .Values.httpRoute }}
{{- if .enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "baton.metadata" (list $ "router") | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: {{ include "baton.publicPath" $ | quote }}}
      backendRefs:
        - {name: {{ include "baton.name" $ }}-router, port: {{ include "baton.port" $ }}}
      # No limit, since it would cover the whole stream.
      timeouts: {request: 0s}
{{- end }}
{{- end }}
