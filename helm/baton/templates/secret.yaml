{{- if eq (toString .Values.existingSecret) (printf "%s-keys" (include "baton.name" .)) }}
{{- $annotations := dig "metadata" "annotations" dict (lookup "v1" "Secret" .Release.Namespace .Values.existingSecret) }}
{{- if and (eq (get $annotations "meta.helm.sh/release-name") .Release.Name) (not (get $annotations "helm.sh/resource-policy")) }}
{{- fail (printf "existingSecret names the keys that this release made, so Helm would delete them. Leave it empty, and they are kept.") }}
{{- end }}
{{- end }}
{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "baton.secret" .)).data | default dict }}
{{- if and .Values.gitops (not $kept) }}
{{- fail (printf "gitops needs existingSecret, or each render would make new keys. Make one with `kubectl -n %s create secret generic NAME --from-literal=api-key=$(openssl rand -hex 20) --from-literal=worker-secret=$(openssl rand -hex 20) --from-literal=kvstore-secret=$(openssl rand -hex 20)`." .Release.Namespace) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (list . "keys") | nindent 2 }}
data:
  {{- range list "api-key" "worker-secret" "kvstore-secret" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
