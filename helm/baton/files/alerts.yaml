# docs/alerts.md says what to do about each. The chart puts its release's own job in the selectors.
groups:
  - name: baton
    rules:
      - alert: BatonDown
        expr: |
          max by (job, model_name) (baton_workers_ready{job="baton"}) == 0 or absent(baton_workers_ready{job="baton"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} has no router with a ready worker."
      - alert: BatonPoolEmpty
        expr: |
          max by (job, model_name, role) (baton_workers_ready{job="baton"}) == 0
          and max by (job, model_name, role) (max_over_time(baton_workers_ready{job="baton"}[1d])) > 0
          and on (job, model_name) max by (job, model_name) (baton_workers_ready{job="baton"}) > 0
          unless max by (job, model_name, role) (baton_autoscaler_wanted_workers{job="baton"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} has lost its {{ $labels.role }} pool, and the other is standing in."
      - alert: BatonRequestsFailing
        # The second part is for requests that failed before their model was known.
        expr: |
          sum by (job, model_name) (rate(baton_request_failure_total{job="baton", status=~"5.."}[5m]))
          > 0.01 * sum by (job, model_name) (rate(baton_time_to_first_token_seconds_count{job="baton"}[5m]))
          or sum by (job) (rate(baton_request_failure_total{job="baton", model_name="", status=~"5.."}[5m]))
          > 0.01 * sum by (job) (rate(baton_time_to_first_token_seconds_count{job="baton"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} end in a server error."
      - alert: BatonOverloaded
        expr: sum by (job, model_name) (rate(baton_request_failure_total{job="baton", status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} is turning requests away."
      - alert: BatonFirstTokenSlow
        expr: |
          histogram_quantile(0.9, sum by (job, model_name, le) (rate(baton_time_to_first_token_seconds_bucket{job="baton"}[5m])))
          > max by (job, model_name) (baton_latency_target_seconds{job="baton", latency="ttft"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} misses its target for the time to the first token."
      - alert: BatonTokensSlow
        # The autoscaler fills workers up to the target, so only a clear miss counts.
        expr: |
          sum by (job, model_name) (rate(baton_inter_token_latency_seconds_sum{job="baton"}[5m]))
          / sum by (job, model_name) (rate(baton_inter_token_latency_seconds_count{job="baton"}[5m]))
          > 1.2 * max by (job, model_name) (baton_latency_target_seconds{job="baton", latency="tpot"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} misses its target for the time between tokens."
      - alert: BatonWorkersCrashing
        # One crash resumes many requests at once, so this counts the minutes in which any did.
        expr: |
          count_over_time((sum by (job, model_name) (increase(baton_resumes_total{job="baton", cause=~"crash|freeze"}[2m])) > 0)[30m:1m]) > 4
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} keep dying or freezing under requests."
      - alert: BatonStoreFailing
        expr: max by (job, model_name) (max_over_time(baton_store_failing{job="baton"}[2m])) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} cannot use the KV store, and are recomputing."
      - alert: BatonKVPoolFull
        expr: sum by (job, model_name) (rate(baton_num_preemptions_total{job="baton"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} keep running out of KV blocks."
      - alert: BatonKernelFallback
        expr: max by (job, instance) (baton_kernel_fallbacks{job="baton"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "A GPU kernel failed its check on {{ $labels.instance }}."
      - alert: BatonControlFailing
        expr: max by (job, part) (baton_control_failing{job="baton"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "In {{ $labels.job }}, the {{ $labels.part }} is failing; /fleet says why."
      - alert: BatonAutoscalerCapped
        expr: sum by (job, model_name) (rate(baton_autoscaler_decisions_total{job="baton", reason="capped"}[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}{{ with $labels.model_name }} ({{ . }}){{ end }} needs more workers than its limits or its budget allow."
