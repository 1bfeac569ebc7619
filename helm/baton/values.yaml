# A name on the Hugging Face hub, or a folder in a volume.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A commit on the hub. Without one, each new pod takes the newest, and pods with different weights cannot hand off.
revision: ""
# The model's name in the API, or a list of names. By default, `model`.
servedModelName: ""
# A hub name or a folder whose tokenizer and chat template replace the model's, and its commit.
tokenizer: ""
tokenizerRevision: ""
# Fields that replace those of the model's config.json.
hfOverrides: {}
# cuda or cpu. values-cpu.yaml goes with the latter.
device: cuda
# What a worker asks the scheduler for, such as nvidia.com/mig-3g.40gb.
gpuResource: nvidia.com/gpu

image:
  # Where `make images REGISTRY=...` pushed them. It must be set.
  registry: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# A Secret with the keys api-key, worker-secret and kvstore-secret. Without one, the chart generates them once.
existingSecret: ""
# Whether clients must present api-key.
requireApiKey: true
# For a gated model: a Secret whose key `token` is a Hugging Face token.
hfTokenSecret: ""

cache:
  # A claim for weights and compiled kernels, which every router and worker mounts at /cache.
  # Without one, each new pod downloads and compiles its own.
  existingClaim: ""

store:
  # kvstore, volume or external.
  type: kvstore
  # For volume: a ReadWriteMany claim that supports flock, and how much of it to fill.
  existingClaim: ""
  maxSizeGiB: 16
  # For external: a redis://, rediss://, lmcache:// or baton:// URL, or a Secret whose key `url` is one.
  url: ""
  urlSecret: ""

# In seconds. Placement, the workers' steps, the autoscaler, the dashboards and the alerts all work to these.
targets:
  ttft: 2.5
  tpot: 0.1

autoscaler:
  enabled: false
  # The most GPUs for both pools together; a CPU worker counts as one. It must be set to enable the autoscaler.
  gpuBudget: null
  periodSeconds: 15
  scaleDownDelaySeconds: 300
  # How long it changes nothing after a `kubectl scale`.
  manualHoldSeconds: 600

# For both pools.
workers:
  # Flags of `baton prefill` and `baton decode` without their dashes, as in `max-model-len: 8192`.
  flags: {}
  # The size of /dev/shm.
  shmSize: 2Gi
  # How long a worker may take to download and load the model before it is restarted.
  startupSeconds: 3600
  # How long the fleet's last worker serves on, after its pod is deleted, while no other is ready.
  standInSeconds: 900

prefill:
  # The first count only. After that, use `kubectl scale` or the autoscaler.
  replicas: 1
  # The autoscaler's limits. With no maximum, the budget decides. With a minimum of 0, it may do without this pool.
  minReplicas: 1
  maxReplicas: null
  # Their product is the pod's number of GPUs.
  tensorParallelSize: 1
  pipelineParallelSize: 1
  # These win over workers.flags.
  flags: {}
  # This and the rest go into the pod as they are. The chart adds the GPUs.
  resources:
    requests: {cpu: "2", memory: 8Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""

# As for prefill.
decode:
  replicas: 1
  minReplicas: 1
  maxReplicas: null
  tensorParallelSize: 1
  pipelineParallelSize: 1
  flags: {}
  resources:
    requests: {cpu: "2", memory: 8Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""

router:
  replicas: 2
  # Flags of `baton router`. With ssl-certfile, the probes, the hooks, the Ingress and the PodMonitor speak HTTPS.
  flags:
    drain-seconds: 120
  # For the router and its preprocessing processes. If you set a memory limit, make it 2Gi or more.
  resources:
    requests: {cpu: "1", memory: 1Gi}
  env: []
  podAnnotations: {}
  # The chart's hooks are scheduled as the routers are.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

kvstore:
  replicas: 1
  # For blocks, in each replica. The pod requests 256 MiB more, unless `resources` names its memory.
  memoryGiB: 8
  # Flags of `baton kvstore`.
  flags: {}
  resources:
    requests: {cpu: "1"}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# For routers and workers, as for a model's folder, a chat template or a store's certificates.
extraVolumes: []
extraVolumeMounts: []

# For every pod. Any user id works. Where the cluster chooses the ids, set fsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

service:
  type: ClusterIP
  annotations: {}

# Either of these publishes /v1 alone, under router.flags.root-path if that is set.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # These are added to, and win over, the chart's own for streaming through NGINX.
  annotations: {}
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the routers, Prometheus among them. With none, anyone may.
  clients: []

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar. One release's dashboards show all releases.
  dashboards: false
  # For all three, as in `release: kube-prometheus-stack`.
  labels: {}
