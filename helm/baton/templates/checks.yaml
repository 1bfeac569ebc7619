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

{{- range $volume, $source := pick . "cache" "weights" "adapters" }}
{{- if and $source.existingClaim $source.hostPath }}
{{- fail (printf "%s takes existingClaim or hostPath, not both." $volume) }}
{{- end }}
{{- end }}
{{- end }}

{{- $served := list }}
{{- range $model := include "baton.models" . | fromJsonArray }}
{{- range include "baton.modelNames" $model | fromJsonArray | uniq }}
{{- if has . $served }}
{{- fail (printf "models.%s is served as %q, and so is another model. Give it a servedModelName." $model.key .) }}
{{- end }}
{{- $served = append $served . }}
{{- end }}

{{- $least := 0 }}
{{- $first := 0 }}
{{- range $pool := $model.pools }}
{{- $least = add $least (mul .minReplicas .gpus) }}
{{- if eq .countFrom "hook" }}{{ $first = add $first (mul .replicas .gpus) }}{{ end }}
{{- if and .maxReplicas (lt (int .maxReplicas) (int .minReplicas)) }}
{{- fail (printf "%s.maxReplicas is less than %s.minReplicas." .path .path) }}
{{- end }}
{{- if mod .gpus .nnodes }}
{{- fail (printf "%s.tensorParallelSize times pipelineParallelSize is %d, which must be a multiple of %s.nnodes." .path (int .gpus) .path) }}
{{- end }}
{{- if and .strategy (gt (int .nnodes) 1) }}
{{- fail (printf "%s.strategy is for workers of one pod. With nnodes, they are replaced one at a time." .path) }}
{{- end }}
{{- range $kind := list "requests" "limits" }}
{{- range $resource, $_ := get $pool.resources $kind | default dict }}
{{- if or (regexMatch "^nvidia.com/(gpu|mig-)" $resource) (eq $resource $model.gpuResource) }}
{{- fail (printf "%s.resources may not name GPUs. A worker gets %s.tensorParallelSize times pipelineParallelSize of gpuResource." $pool.path $pool.path) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- with $model.autoscaler }}
{{- if .enabled }}
{{- $path := ternary "autoscaler" (printf "models.%s.autoscaler" $model.key) (empty $model.key) }}
{{- if not .gpuBudget }}
{{- fail (printf "%s.enabled needs %s.gpuBudget, the most GPUs for both pools together." $path $path) }}
{{- end }}
{{- if lt (int .gpuBudget) (int $least) }}
{{- fail (printf "%s.gpuBudget is %d, but prefill.minReplicas and decode.minReplicas take %d." $path (int .gpuBudget) (int $least)) }}
{{- end }}
{{- if and $.Release.IsInstall (lt (int .gpuBudget) (int $first)) }}
{{- fail (printf "%s.gpuBudget is %d, but prefill.replicas and decode.replicas take %d." $path (int .gpuBudget) (int $first)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
