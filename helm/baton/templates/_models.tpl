{{/*
Every model, as a JSON list, with its `name`, which begins its objects' names, and its `pools` by role. The first is
the one at the top of the values.

A value that release 0.1 lacked may be missing in any template, since `helm upgrade --reuse-values` gives it no default.
*/}}
{{- define "baton.models" -}}
{{- $first := merge (dict "name" (include "baton.name" .) "key" "") (deepCopy (omit .Values "models" "global")) }}
{{- $models := list $first }}
{{- $alone := dict "replicas" 1 "minReplicas" 1 "maxReplicas" nil "tensorParallelSize" 1 "pipelineParallelSize" 1 }}
{{- $alone = merge $alone (dict "nnodes" 1 "flags" dict "resources" dict) }}
{{- range $key, $own := .Values.models }}
{{- $model := dict "name" (include "baton.shortened" (printf "%s-%s" $first.name $key)) "key" $key }}
{{- range $values := list (pick $first "device" "gpuResource") (deepCopy $own) }}
{{- range $field, $value := $values }}{{ $_ := set $model $field $value }}{{ end }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- $pool := dict }}
{{- range $values := list (get $first $role) $alone (dict "enabled" (or (eq $role "decode") (hasKey $own $role))) (get $own $role | default dict) }}
{{- range $field, $value := $values }}{{ $_ := set $pool $field $value }}{{ end }}
{{- end }}
{{- if and (gt (int $pool.nnodes) 1) (not (dig $role "strategy" dict $own)) }}{{ $_ := set $pool "strategy" dict }}{{ end }}
{{- $_ := set $model $role $pool }}
{{- end }}
{{- $models = append $models $model }}
{{- end }}

{{- range $model := $models }}
{{- $pools := dict }}
{{- range $role, $pool := pick $model "prefill" "decode" }}
{{- if dig "enabled" true $pool }}
{{- $nnodes := int ($pool.nnodes | default 1) }}
{{- $gpus := mul $pool.tensorParallelSize $pool.pipelineParallelSize }}
{{- $_ := set $pool "nnodes" $nnodes }}
{{- $_ = set $pool "gpus" $gpus }}
{{- $_ = set $pool "gpusPerPod" (div $gpus $nnodes) }}
{{- $_ = set $pool "component" (list $model.key $role | compact | join "-") }}
{{- $_ = set $pool "path" (ternary $role (printf "models.%s.%s" $model.key $role) (empty $model.key)) }}
{{- /* A pod, and a router, tell from a StatefulSet's name how many of its pods make a worker. */}}
{{- $_ = set $pool "name" (printf "%s-%s%s" $model.name $role (ternary (printf "-x%d" $nnodes) "" (gt $nnodes 1))) }}
{{- $_ = set $pool "resource" (ternary "statefulsets" "deployments" (gt $nnodes 1)) }}
{{- /* Who sets its count. A hook cannot complete a StatefulSet's first worker, since `--wait` would wait for it first. */}}
{{- $owner := ternary "autoscaler" "values" (dig "autoscaler" "enabled" false $model) }}
{{- $_ = set $pool "countFrom" (ternary "hook" $owner (and (not $.Values.gitops) (eq $nnodes 1))) }}
{{- $_ = set $pools $role $pool }}
{{- end }}
{{- end }}
{{- $_ := set $model "pools" $pools }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* All the models' pools, as a JSON list. */}}
{{- define "baton.pools" -}}
{{- $pools := list }}
{{- range include "baton.models" . | fromJsonArray }}
{{- range .pools }}{{ $pools = append $pools . }}{{ end }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* Takes a model. As a JSON list. */}}
{{- define "baton.modelNames" -}}
{{- $names := .servedModelName | default .model -}}
{{ ternary (list $names) $names (kindIs "string" $names) | toJson }}
{{- end }}

{{/* Takes a model. The flags that choose it, as a JSON map. */}}
{{- define "baton.modelChoice" -}}
{{- $flags := dict "model" .model "revision" .revision "hf-overrides" .hfOverrides }}
{{- range $name, $value := merge $flags (dict "tokenizer" .tokenizer "tokenizer-revision" .tokenizerRevision) }}
{{- if not $value }}{{ $_ := unset $flags $name }}{{ end }}
{{- end }}
{{- toJson $flags }}
{{- end }}

{{/* Takes a model. */}}
{{- define "baton.modelFlags" -}}
{{- include "baton.flags" (include "baton.modelChoice" . | fromJson) }}
{{- range include "baton.modelNames" . | fromJsonArray }}
{{- include "baton.flags" (dict "served-model-name" .) }}
{{- end }}
{{- end }}

{{/* Takes a model. The router's flags for its autoscaler, as a JSON map. */}}
{{- define "baton.scalingFlags" -}}
{{- $flags := dict }}
{{- if (.autoscaler).enabled }}
{{- $flags = dict "autoscale" true "scale-deployments" .name "gpu-budget" .autoscaler.gpuBudget "min-prefill" 0 "max-prefill" 0 }}
{{- range $role, $pool := .pools }}
{{- $_ := set $flags (printf "min-%s" $role) $pool.minReplicas }}
{{- $_ = set $flags (printf "max-%s" $role) $pool.maxReplicas }}
{{- $_ = set $flags (printf "%s-gpus" $role) $pool.gpus }}
{{- if gt (int $pool.nnodes) 1 }}{{ $_ = set $flags (printf "%s-nnodes" $role) $pool.nnodes }}{{ end }}
{{- end }}
{{- end }}
{{- toJson $flags }}
{{- end }}
