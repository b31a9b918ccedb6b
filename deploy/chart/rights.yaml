# Every right of every program.
#   fleet: in the namespaces of the Clusters      home: in the release's namespace
#   global: on objects that have no namespace     managementCluster: only with drainManagementCluster
#   capa: in infraTeardown.capaNamespace          callerVerbs: each becomes a ClusterRole for callers

reviews:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}

orchestrator:
  fleet:
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters, machines, machinesets, machinedeployments], verbs: [list, watch, patch]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machines/status], verbs: [patch]}
    - {apiGroups: [infrastructure.cluster.x-k8s.io, controlplane.cluster.x-k8s.io], resources: ["*"], verbs: [get]}
    - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
    - {apiGroups: [offramp.dev], resources: [drain], verbs: [look, act, override, fence]}
    - {apiGroups: [offramp.dev], resources: [node-deletion], verbs: [act, fence]}
    - {apiGroups: [offramp.dev], resources: [scale-planner], verbs: [act]}
    - {apiGroups: [offramp.dev], resources: [infra-teardown], verbs: [look, act, override]}
    - {apiGroups: [offramp.dev], resources: [nodemaintenances], verbs: [list, watch, patch]}
    - {apiGroups: [offramp.dev], resources: [nodemaintenances/status], verbs: [patch]}
  home:
    - {apiGroups: [offramp.dev], resources: [nodemaintenances], verbs: [list, watch, patch]}
    - {apiGroups: [offramp.dev], resources: [nodemaintenances/status], verbs: [patch]}
    - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
    - {apiGroups: [offramp.dev], resources: [machineremovals, clusterteardowns], verbs: [get, list, create, delete]}
    - {apiGroups: [offramp.dev], resources: [machineremovals/status, clusterteardowns/status], verbs: [update]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [offramp-orchestrator], verbs: [get, update, patch]}
  managementCluster:
    - {apiGroups: [offramp.dev], resources: [drain], verbs: [look, act]}

drain:
  callerVerbs: [look, act, override, fence]
  fleet:
    - {apiGroups: [""], resources: [secrets], verbs: [get]}
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters, machines], verbs: [get]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machinedrainrules], verbs: [list]}
    # To keep the Machine of a Node in maintenance from remediation.
    - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list, patch]}
  managementCluster: &draining
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
    - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
    - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
    - {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [get]}
    - {apiGroups: [apps], resources: [daemonsets], verbs: [get]}
    - {apiGroups: [batch], resources: [jobs], verbs: [get]}
    - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
    - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch]}
    # For surge.
    - {apiGroups: [""], resources: [pods], verbs: [patch]}
    - {apiGroups: [""], resources: [services], verbs: [list]}
    - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
    - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
    - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
    # To withdraw a pod: its slot in its budget, and what else goes by its labels.
    - {apiGroups: [policy], resources: [poddisruptionbudgets/status], verbs: [patch]}
    - {apiGroups: [""], resources: [namespaces], verbs: [get]}
    - &cilium
      apiGroups: [cilium.io]
      resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies, ciliumegressgatewaypolicies]
      verbs: [list]
    - &networks
      apiGroups: [crd.antrea.io, crd.projectcalico.org, networking.k8s.aws, policy.networking.k8s.io]
      resources: [networkpolicies, clusternetworkpolicies, globalnetworkpolicies, applicationnetworkpolicies,
        adminnetworkpolicies, baselineadminnetworkpolicies, groups, clustergroups]
      verbs: [list]
    - &meshes
      apiGroups: [kuma.io, networking.istio.io, policy.linkerd.io, security.istio.io]
      resources: [meshtrafficpermissions, sidecars, envoyfilters, servers, authorizationpolicies, peerauthentications,
        requestauthentications]
      verbs: [list]
    # To quote why a replacement is refused, and to offer no extra pod that a quota would refuse.
    - {apiGroups: [""], resources: [events, resourcequotas], verbs: [list]}
    # For CheckMovedPods.
    - {apiGroups: [""], resources: [pods], verbs: [get]}
    - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
    # For a dry run's forecast, and for the reclaim policies that a teardown notes.
    - {apiGroups: [""], resources: [namespaces, persistentvolumes], verbs: [list]}
    - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [list]}
    - {apiGroups: [batch], resources: [jobs], verbs: [list]}
    - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations], verbs: [list]}
    # For a forecast, and for a remedy that adds a replica.
    - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}

node-deletion:
  callerVerbs: [look, act, fence]
  fleet:
    - {apiGroups: [""], resources: [secrets], verbs: [get]}
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list]}
  managementCluster:
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, delete]}
    - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
    - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch, delete]}

scale-planner:
  callerVerbs: [look, act]
  fleet:
    - {apiGroups: [""], resources: [secrets], verbs: [get]}
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machinedrainrules], verbs: [list]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list, patch]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machines/status], verbs: [get, patch]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machinesets], verbs: [get, list, patch]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments], verbs: [get, list, patch]}
  # For check.
  managementCluster:
    - {apiGroups: [""], resources: [namespaces, nodes, persistentvolumes, pods, services], verbs: [list]}
    - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
    - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [list]}
    - {apiGroups: [batch], resources: [jobs], verbs: [list]}
    - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
    - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
    - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations], verbs: [list]}
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
      verbs: [list]
    - *cilium
    - *networks
    - *meshes

infra-teardown:
  callerVerbs: [look, act, override]
  fleet:
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get, list]}
    - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [awsclusters], verbs: [get, list]}
    - {apiGroups: [controlplane.cluster.x-k8s.io], resources: [awsmanagedcontrolplanes], verbs: [get, list]}
    - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  home:
    - {apiGroups: [offramp.dev], resources: [clusterteardowns], verbs: [list]}
  global:
    - apiGroups: [infrastructure.cluster.x-k8s.io]
      resources: [awsclustercontrolleridentities, awsclusterstaticidentities, awsclusterroleidentities]
      verbs: [get]
  capa:
    - {apiGroups: [""], resources: [secrets], verbs: [get]}

release:
  fleet:
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters, machines, machinesets, machinedeployments], verbs: [list, patch]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machines/status], verbs: [patch]}
    # To end the surges of drains that are under way, and the NodeMaintenances.
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters, machines], verbs: [get]}
    - {apiGroups: [""], resources: [secrets], verbs: [get]}
    - &maintenances {apiGroups: [offramp.dev], resources: [nodemaintenances], verbs: [get, list, patch]}
  home:
    - *maintenances
  # To give back the Nodes of offramp's own cluster, and end their surges.
  managementCluster: *draining
  # To tell whether Helm is uninstalling. The template adds `get` on the Secret in which Helm records the release.
  uninstall:
    - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [offramp-release], verbs: [get]}
    - {apiGroups: [batch], resources: [jobs], resourceNames: [offramp-uninstall], verbs: [get]}

# The CronJob that hands deleted Machines to Cluster API while no orchestrator leads. It cannot change a Cluster.
fall-back:
  fleet:
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get, list]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments], verbs: [list]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list, patch]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machines/status], verbs: [patch]}
    # To compare a Node's providerID with its Machine's, and to end surges.
    - {apiGroups: [""], resources: [secrets], verbs: [get]}
  home:
    - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [offramp-orchestrator], verbs: [get]}
    - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [offramp-orchestrator], verbs: [get]}
    - {apiGroups: [offramp.dev], resources: [machineremovals], verbs: [get]}

# The Job that makes the certificate and publishes its authority. Its Secret's name comes from the values.
certificates:
  home:
    - {apiGroups: [""], resources: [configmaps], verbs: [create]}
    - {apiGroups: [""], resources: [configmaps], resourceNames: [offramp-ca], verbs: [patch]}
