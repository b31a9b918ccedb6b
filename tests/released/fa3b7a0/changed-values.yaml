# Every value of this release's chart, set to something other than its default.
image:
  repository: example/offramp
  tag: pinned
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pullPolicy: Always
  pullSecrets: [{name: pull}]
namespaces: [fleet]
clusterSelector: shard=a
drainManagementCluster: true
ipv6: true
released: true
alwaysRenderUninstallHook: true
orchestrator:
  unreachableClusterTimeout: 0
  fallbackAfter: 1m30s
  replicas: 3
  extraArgs: [--lease-duration=20s]
  env: [{name: ORCHESTRATOR_SETTING, value: "1"}]
  serviceAccountAnnotations: {team: platform}
  resources: {limits: {memory: 1Gi}}
  nodeSelector: {tier: own}
  tolerations: [{key: own, operator: Exists}]
  affinity: {podAntiAffinity: {}}
  podLabels: {tier: own}
  podAnnotations: {tier: own}
  extraVolumes: [{name: own, emptyDir: {}}]
  extraVolumeMounts: [{name: own, mountPath: /own}]
drain:
  replicas: 3
  extraArgs: [--max-calls=10]
  env: [{name: DRAIN_SETTING, value: "1"}]
  serviceAccountAnnotations: {team: platform}
  resources: {limits: {memory: 2Gi}}
  nodeSelector: {tier: own}
  tolerations: [{key: own, operator: Exists}]
  affinity: {podAntiAffinity: {}}
  podLabels: {tier: own}
  podAnnotations: {tier: own}
  extraVolumes: [{name: own, emptyDir: {}}]
  extraVolumeMounts: [{name: own, mountPath: /own}]
nodeDeletion:
  replicas: 3
  extraArgs: [--max-calls=11]
  env: [{name: NODE_DELETION_SETTING, value: "1"}]
  serviceAccountAnnotations: {team: platform}
  resources: {limits: {memory: 1Gi}}
  nodeSelector: {tier: own}
  tolerations: [{key: own, operator: Exists}]
  affinity: {podAntiAffinity: {}}
  podLabels: {tier: own}
  podAnnotations: {tier: own}
  extraVolumes: [{name: own, emptyDir: {}}]
  extraVolumeMounts: [{name: own, mountPath: /own}]
scalePlanner:
  replicas: 3
  extraArgs: [--max-calls=12]
  env: [{name: SCALE_PLANNER_SETTING, value: "1"}]
  serviceAccountAnnotations: {team: platform}
  resources: {limits: {memory: 1Gi}}
  nodeSelector: {tier: own}
  tolerations: [{key: own, operator: Exists}]
  affinity: {podAntiAffinity: {}}
  podLabels: {tier: own}
  podAnnotations: {tier: own}
  extraVolumes: [{name: own, emptyDir: {}}]
  extraVolumeMounts: [{name: own, mountPath: /own}]
infraTeardown:
  enabled: false
  capaNamespace: capa-system
  roleARN: arn:aws:iam::111122223333:role/offramp
  replicas: 3
  extraArgs: [--max-calls=13]
  env: [{name: INFRA_TEARDOWN_SETTING, value: "1"}]
  serviceAccountAnnotations: {team: platform}
  resources: {limits: {memory: 1Gi}}
  nodeSelector: {tier: own}
  tolerations: [{key: own, operator: Exists}]
  affinity: {podAntiAffinity: {}}
  podLabels: {tier: own}
  podAnnotations: {tier: own}
  extraVolumes: [{name: own, emptyDir: {}}]
  extraVolumeMounts: [{name: own, mountPath: /own}]
tls:
  certManager: {enabled: true, issuerRef: {kind: ClusterIssuer, name: company}}
  existingSecret: own-tls
networkPolicy:
  enabled: false
  callers: [{podSelector: {}}]
  scrapers: [{podSelector: {}}]
otlpEndpoint: http://collector:4317
logFilter: debug
monitoring: {serviceMonitor: true, alerts: true, dashboard: true, labels: {team: platform}}
disruptionBudgets: true
avoidControlPlane: true
nodeSelector: {pool: system}
tolerations: [{key: system, operator: Exists}]
affinity: {podAffinity: {}}
podLabels: {team: platform}
podAnnotations: {team: platform}
extraVolumes: [{name: shared, emptyDir: {}}]
extraVolumeMounts: [{name: shared, mountPath: /extra}]
priorityClassName: platform-critical
global: {set-by: a parent chart}
