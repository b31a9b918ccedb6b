{{/* The gRPC services that are switched on: name, then its values. */}}
{{- define "offramp.services" -}}
{{- $services := dict "drain" .Values.drain "node-deletion" .Values.nodeDeletion "scale-planner" .Values.scalePlanner }}
{{- if .Values.infraTeardown.enabled }}
{{- $_ := set $services "infra-teardown" .Values.infraTeardown }}
{{- end }}
{{- toYaml $services }}
{{- end }}

{{- define "offramp.programs" -}}
{{- set (include "offramp.services" . | fromYaml) "orchestrator" .Values.orchestrator | toYaml }}
{{- end }}

{{/* Takes (list $ name). */}}
{{- define "offramp.selector" -}}
app.kubernetes.io/name: offramp
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* Takes (list $ name). */}}
{{- define "offramp.metadata" -}}
name: offramp-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "offramp.selector" . | nindent 2 }}
{{- end }}

{{- define "offramp.tlsSecret" -}}
{{ .Values.tls.existingSecret | default "offramp-tls" }}
{{- end }}

{{/* A role and its binding. Takes (list $ account suffix namespaces rules); no namespaces means cluster-wide. */}}
{{- define "offramp.grant" -}}
{{- $ := index . 0 }}
{{- $account := index . 1 }}
{{- $name := printf "%s-%s%s" $.Release.Name $account (index . 2) }}
{{- $rules := index . 4 }}
{{- range $namespace := (index . 3 | default (list "")) }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
rules: {{ toJson $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: offramp-{{ $account }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
