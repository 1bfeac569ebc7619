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
# The size of the model's files. With it, a worker asks for room to download them, and on a CPU for memory to hold them.
modelSizeGiB: 0
# cuda or cpu. values-cpu.yaml goes with the latter.
device: cuda
# What a worker asks the scheduler for, such as nvidia.com/mig-3g.40gb.
gpuResource: nvidia.com/gpu

# Further models behind the same routers, by a short name that goes into their objects' names. Each takes the values
# above, and workers.flags, workers.shmSize, router.flags, autoscaler.enabled, autoscaler.gpuBudget, prefill and decode.
# It has a prefill pool only if `prefill` is given. Its pools start from those below, without their counts, sizes, flags
# and resources.
models: {}
#   embed:
#     model: sentence-transformers/all-MiniLM-L6-v2
#     decode: {replicas: 2}

# For Argo CD, Flux or `helm template`. The manifests then hold each pool's `replicas`, unless the autoscaler sets it,
# and there are no hooks. It needs existingSecret.
gitops: false

image:
  # Where `make images REGISTRY=...` pushed them. It must be set.
  registry: ""
  # By default, the chart's appVersion.
  tag: ""
  # By image (slim, worker or worker-cpu), as in `slim: sha256:...`. A digest wins over the tag.
  digests: {}
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# A Secret with the keys api-key, worker-secret and kvstore-secret. Without one, the chart generates them once.
existingSecret: ""
# Whether clients must present api-key.
requireApiKey: true
# For a gated model: a Secret whose key `token` is a Hugging Face token.
hfTokenSecret: ""

# Each of these three volumes is a claim or a folder of the node. The restricted pod security profile forbids the latter.
# /cache in routers and workers, for downloads and compiled kernels. Without it, each new pod makes its own.
cache:
  existingClaim: ""
  hostPath: ""
# /models in routers and workers, read-only, as for `model: /models/llama`.
weights:
  existingClaim: ""
  hostPath: ""
# /adapters in workers, read-only, for the LoRA adapters that `lora-modules` or `lora-dir` name in workers.flags.
adapters:
  existingClaim: ""
  hostPath: ""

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
  # The size of /dev/shm. By default, 2Gi for each of a pod's GPUs.
  shmSize: ""
  # How long a worker may take to download and load the model before it is restarted.
  startupSeconds: 3600
  # How long a worker may serve on after its pod is deleted, while no other can take its place or its streams.
  standInSeconds: 900
  # An account that exists, or annotations for one that the chart makes. With neither, the namespace's default.
  serviceAccount: {name: "", annotations: {}}

prefill:
  # Without this pool, decode workers do both legs.
  enabled: true
  # The first count of workers. After that, use `kubectl scale` or the autoscaler.
  # With gitops, or with nnodes over 1, it is the count for good, and is not used while the autoscaler is on.
  replicas: 1
  # The autoscaler's limits. With no maximum, the budget decides. With a minimum of 0, it may do without this pool.
  minReplicas: 1
  maxReplicas: null
  # Their product is a worker's number of GPUs.
  tensorParallelSize: 1
  pipelineParallelSize: 1
  # How many pods share those GPUs. With more than one, the pool is a StatefulSet.
  nnodes: 1
  # These win over workers.flags.
  flags: {}
  # The chart adds the GPUs. Unless they are given, it requests 2 cores and 8Gi for each. Name an RDMA device here.
  resources: {}
  # The Deployment's. By default pods are replaced one at a time, the old one first.
  strategy: {}
  # The rest go into the pod as they are.
  env: []
  podLabels: {}
  podAnnotations: {}
  initContainers: []
  # The container's, over the chart's own.
  securityContext: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  # A constraint with no labelSelector is for this pool's pods.
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""

# As for prefill.
decode:
  replicas: 1
  minReplicas: 1
  maxReplicas: null
  tensorParallelSize: 1
  pipelineParallelSize: 1
  nnodes: 1
  flags: {}
  resources: {}
  strategy: {}
  env: []
  podLabels: {}
  podAnnotations: {}
  initContainers: []
  securityContext: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""

router:
  replicas: 2
  # Flags of `baton router`. With ssl-certfile, the probes, the hooks, the Ingress and the PodMonitor speak HTTPS.
  flags:
    drain-seconds: 120
  # For the router and its preprocessing processes. It requests 1Gi, or 512Mi beside a memory limit, which should be 2Gi or more.
  resources:
    requests: {cpu: "1"}
  # By default pods are replaced one at a time, the new one first.
  strategy: {}
  # An account that exists, or annotations for the one that the chart makes. It gets the routers' Role.
  serviceAccount: {name: "", annotations: {}}
  env: []
  podLabels: {}
  podAnnotations: {}
  initContainers: []
  securityContext: {}
  # The chart's hooks are scheduled as the routers are.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # By default, the replicas prefer different nodes.
  topologySpreadConstraints: []
  priorityClassName: ""

kvstore:
  replicas: 1
  # For blocks, in each replica. The pod requests 256 MiB more, unless `resources` names its memory.
  memoryGiB: 8
  # With a size, each replica gets a claim, where blocks outlast its memory and its restarts.
  # Kubernetes cannot change a StatefulSet's claims, so delete the StatefulSet before you change these.
  disk: {sizeGiB: 0, storageClassName: ""}
  # Flags of `baton kvstore`.
  flags: {}
  resources:
    requests: {cpu: "1"}
  env: []
  podLabels: {}
  podAnnotations: {}
  initContainers: []
  securityContext: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""

# For routers and workers, as for a chat template or a store's certificates.
extraVolumes: []
extraVolumeMounts: []

# For every object and every pod.
commonLabels: {}

# For every pod. Any user id works. Where the cluster chooses the ids, set fsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

service:
  type: ClusterIP
  port: 8000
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
