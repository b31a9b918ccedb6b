{{- $rights := .Files.Get "rights.yaml" | fromYaml }}
{{- $services := include "offramp.services" . | fromYaml }}
{{- range $name := include "offramp.programs" . | fromYaml | keys | sortAlpha | concat (list "release") }}
{{- $own := get $rights $name }}
{{- include "offramp.grant" (list $ $name "" $.Values.namespaces $own.fleet) }}
{{- with $own.home }}
{{- include "offramp.grant" (list $ $name "-home" (list $.Release.Namespace) .) }}
{{- end }}
{{- if hasKey $services $name }}
{{- include "offramp.grant" (list $ $name "-global" list (concat $rights.reviews ($own.global | default list))) }}
{{- end }}
{{- if and $own.capa $.Values.infraTeardown.capaNamespace }}
{{- include "offramp.grant" (list $ $name "-capa" (list $.Values.infraTeardown.capaNamespace) $own.capa) }}
{{- end }}
{{- if and $.Values.drainManagementCluster $own.managementCluster }}
{{- include "offramp.grant" (list $ $name "-management-cluster" list $own.managementCluster) }}
{{- end }}
{{- range $verb := $own.callerVerbs }}
---
# For your own callers. Bind it in a Cluster's namespace, or cluster-wide.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-{{ $name }}-{{ $verb }}
rules:
  - {apiGroups: [offramp.dev], resources: [{{ $name }}], verbs: [{{ $verb }}]}
{{- end }}
{{- end }}
