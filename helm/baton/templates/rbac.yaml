{{- $account := include "baton.routerAccount" . }}
{{- range $component, $name := dict "router" $account "workers" (include "baton.workersAccount" .) }}
{{- $given := (get $.Values $component).serviceAccount | default dict }}
{{- if and $name (not $given.name) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.named" (list $ $name) | nindent 2 }}
  {{- with $given.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "baton.metadata" (list . "router") | nindent 2 }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- $scales := false }}
  {{- range include "baton.models" . | fromJsonArray }}
  {{- if (.autoscaler).enabled }}
  {{- $scales = true }}
  {{- range .pools }}
  - {apiGroups: [apps], resources: [{{ .resource }}/scale], resourceNames: [{{ .name }}], verbs: [get, update]}
  {{- end }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ .name }}-autoscaler], verbs: [get, update]}
  {{- end }}
  {{- end }}
  {{- if $scales }}
  # RBAC cannot limit the rest by name. The patch marks the pod that a scale-down should remove.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "baton.metadata" (list . "router") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "baton.name" . }}-router}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote .Release.Namespace }}}
