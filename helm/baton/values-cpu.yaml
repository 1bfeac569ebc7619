# A small model on a cluster with no GPUs. A worker runs as many threads as its CPU limit.
device: cpu
workers:
  shmSize: 64Mi
prefill:
  resources:
    requests: {cpu: "2", memory: 2Gi}
    limits: {cpu: "2"}
  tolerations: []
decode:
  resources:
    requests: {cpu: "2", memory: 2Gi}
    limits: {cpu: "2"}
  tolerations: []
router:
  resources:
    requests: {cpu: 250m, memory: 512Mi}
kvstore:
  memoryGiB: 1
  resources:
    requests: {cpu: 250m}
targets:
  ttft: 5.0
  tpot: 0.2
