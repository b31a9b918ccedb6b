image:
  # `make dist` builds it. Push it where your cluster can pull it.
  repository: offramp
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:... If it is set, it decides which image runs, whatever the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The namespaces of your Clusters. Every right is narrowed to them. Empty means all.
namespaces: []
# Act only on Clusters that match this label selector.
clusterSelector: ""
# Let drain, node-deletion and check serve requests that name no Cluster, which act on the management cluster itself.
# A NodeMaintenance for the Nodes of this cluster needs it.
drainManagementCluster: false
# Listen on IPv6 too. Set it where that is the first or only address family of Pods.
ipv6: false

# Takes every hook, finalizer and mark off, as `helm uninstall` does. For GitOps tools that run no uninstall
# hook: set it, wait for the Job offramp-release, then remove the chart.
released: false
# The uninstall hook is rendered only when Helm talks to a cluster, and acts only while Helm is uninstalling. With this
# it is always rendered, and releases the Clusters whenever it runs. It is for a tool that renders offline, and runs
# Helm's pre-delete hooks itself.
alwaysRenderUninstallHook: false

orchestrator:
  replicas: 2
  # How long neither offramp nor Cluster API may reach a cluster before a Machine goes undrained. 0 is never.
  unreachableClusterTimeout: 5m
  # How long the hook may stay with no evidence that drain works, before Cluster API goes on alone. 0 is never.
  fallbackAfter: 2m
  # How long no orchestrator may lead before a CronJob hands deleted Machines to Cluster API. If this or fallbackAfter
  # is 0, there is no such CronJob.
  leaderlessFallbackAfter: 10m
  extraArgs: []
  env: []
  serviceAccountAnnotations: {}
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 512Mi}

drain:
  replicas: 2
  extraArgs: []
  env: []
  serviceAccountAnnotations: {}
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 1Gi}

nodeDeletion:
  replicas: 2
  extraArgs: []
  env: []
  serviceAccountAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 512Mi}

scalePlanner:
  replicas: 2
  extraArgs: []
  env: []
  serviceAccountAnnotations: {}
  # Snapshots of clusters take at most 1 GiB, and large requests 256 MiB. With another limit, set --snapshot-memory.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 2Gi}

infraTeardown:
  # Off means no teardown, no fencing and no word from load balancers, and no Pod with rights in AWS.
  enabled: true
  # Where the AWS provider keeps the Secrets of static identities. Empty grants no right to them.
  capaNamespace: ""
  # The IAM role for its ServiceAccount (IRSA). It stands in for AWSClusterControllerIdentity.
  roleARN: ""
  replicas: 2
  extraArgs: []
  env: []
  serviceAccountAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 512Mi}

tls:
  # By default a Job makes an authority and a certificate in the cluster, once. In every mode, the ConfigMap
  # offramp-ca holds the authority for callers.
  certManager:
    enabled: false
    # Empty makes a self-signed authority. An issuer of your own must fill in ca.crt.
    issuerRef: {}
  # A Secret with tls.crt, tls.key and ca.crt.
  existingSecret: ""

networkPolicy:
  enabled: true
  # Who may connect to the services, beside the orchestrator.
  callers:
    - namespaceSelector:
        matchLabels: {offramp.dev/caller: "true"}
  # Who may read /metrics. Empty means anyone in the cluster.
  scrapers: []

# An OTLP/gRPC collector, such as http://jaeger-collector.observability:4317.
otlpEndpoint: ""
# RUST_LOG. Empty keeps the default.
logFilter: ""

monitoring:
  # These two need the Prometheus operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  labels: {}

# A budget of maxUnavailable: 1 for each program. Off, because it would block the drain of the only Node that can run
# them, and because any replica carries on where another stopped.
disruptionBudgets: false

# Keep the Pods off control-plane Nodes. By default they may run there, as Cluster API's manager may: a cluster that
# has lost all its workers needs the orchestrator to let their Machines go.
avoidControlPlane: false

# For every Pod. Each program's own section takes these keys too: its lists are added, and its maps are merged in.
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
extraVolumes: []
extraVolumeMounts: []

priorityClassName: ""

# For every Pod. OpenShift assigns the ids itself, so there set runAsUser, runAsGroup and fsGroup to null. If
# the whole value is null, as after an upgrade with --reuse-values, these defaults apply.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
