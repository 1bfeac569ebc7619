{{- /* What the schema cannot say, or could not say clearly. */ -}}
{{- with .Values }}
{{- if not .image.registry }}
{{- fail "image.registry is not set, and no image is published. Build and push them with `make images REGISTRY=registry.example.com/team`, then add `--set image.registry=registry.example.com/team`." }}
{{- end }}

{{- if and (eq .store.type "volume") (not .store.existingClaim) }}
{{- fail "store.type=volume needs store.existingClaim, a ReadWriteMany claim." }}
{{- end }}
{{- if and (ne .store.type "volume") .store.existingClaim }}
{{- fail "store.existingClaim is only for store.type=volume." }}
{{- end }}
{{- if and (eq .store.type "external") (eq (empty .store.url) (empty .store.urlSecret)) }}
{{- fail "store.type=external needs one of store.url and store.urlSecret." }}
{{- end }}
{{- if and (ne .store.type "external") (or .store.url .store.urlSecret) }}
{{- fail "store.url and store.urlSecret are only for store.type=external." }}
{{- end }}

{{- if and .ingress.enabled (not .ingress.host) }}
{{- fail "ingress.enabled needs ingress.host." }}
{{- end }}
{{- if and .httpRoute.enabled (not .httpRoute.parentRefs) }}
{{- fail "httpRoute.enabled needs httpRoute.parentRefs, which name the Gateway." }}
{{- end }}
{{- if eq (int (get .router.flags "ssl-cert-reqs")) 2 }}
{{- fail "router.flags.ssl-cert-reqs may not be 2, since a kubelet's probe has no certificate. Require clients' certificates at the ingress." }}
{{- end }}

{{- $least := 0 }}
{{- $first := 0 }}
{{- range $role, $pool := pick . "prefill" "decode" }}
{{- $least = add $least (mul $pool.minReplicas (include "baton.gpus" $pool)) }}
{{- $first = add $first (mul $pool.replicas (include "baton.gpus" $pool)) }}
{{- if and $pool.maxReplicas (lt (int $pool.maxReplicas) (int $pool.minReplicas)) }}
{{- fail (printf "%s.maxReplicas is less than %s.minReplicas." $role $role) }}
{{- end }}
{{- range $kind := list "requests" "limits" }}
{{- range $resource, $_ := get $pool.resources $kind | default dict }}
{{- if or (hasPrefix "nvidia.com/" $resource) (eq $resource $.Values.gpuResource) }}
{{- fail (printf "%s.resources may not name GPUs. A pod gets %s.tensorParallelSize times %s.pipelineParallelSize of gpuResource." $role $role $role) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if .autoscaler.enabled }}
{{- if not .autoscaler.gpuBudget }}
{{- fail "autoscaler.enabled needs autoscaler.gpuBudget, the most GPUs for both pools together." }}
{{- end }}
{{- if lt (int .autoscaler.gpuBudget) (int $least) }}
{{- fail (printf "autoscaler.gpuBudget is %d, but prefill.minReplicas and decode.minReplicas take %d." (int .autoscaler.gpuBudget) (int $least)) }}
{{- end }}
{{- if and $.Release.IsInstall (lt (int .autoscaler.gpuBudget) (int $first)) }}
{{- fail (printf "autoscaler.gpuBudget is %d, but prefill.replicas and decode.replicas take %d." (int .autoscaler.gpuBudget) (int $first)) }}
{{- end }}
{{- end }}
{{- end }}
