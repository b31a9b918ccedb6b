{{/*
What all Pods share. After `helm upgrade --reuse-values`, a value that is newer than the release is nil, so each has
a default here too.
*/}}

{{/* Takes (list $ name programValues). The selector's labels win, or a Deployment would lose its Pods. */}}
{{- define "offramp.podMetadata" -}}
{{- $ := index . 0 }}
{{- $program := index . 2 }}
{{- $selector := include "offramp.selector" (list $ (index . 1)) | fromYaml -}}
labels: {{ merge $selector (default dict $program.podLabels) (default dict $.Values.podLabels) | toJson }}
{{- with merge dict (default dict $program.podAnnotations) (default dict $.Values.podAnnotations) }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes (list $ programValues). */}}
{{- define "offramp.pod" -}}
{{- $values := (first .).Values }}
{{- $program := last . }}
{{- $tolerations := concat (default list $values.tolerations) (default list $program.tolerations) }}
{{- if not $values.avoidControlPlane }}
{{- range list "control-plane" "master" }}
{{- $tolerations = append $tolerations (dict "key" (print "node-role.kubernetes.io/" .) "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- end }}
{{- $security := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $ids := dict "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532 }}
{{- range $key, $value := ternary $ids $values.podSecurityContext (kindIs "invalid" $values.podSecurityContext) }}
{{- $security = ternary (omit $security $key) (set (deepCopy $security) $key $value) (kindIs "invalid" $value) }}
{{- end -}}
securityContext: {{ toJson $security }}
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
nodeSelector: {{ merge dict (default dict $program.nodeSelector) (default dict $values.nodeSelector) | toJson }}
tolerations: {{ default list $tolerations | toJson }}
{{- with mergeOverwrite (deepCopy (default dict $values.affinity)) (deepCopy (default dict $program.affinity)) }}
affinity: {{ toJson . }}
{{- end }}
priorityClassName: {{ $values.priorityClassName | quote }}
{{- end }}

{{- define "offramp.container" -}}
{{- $image := .Values.image -}}
image: "{{ $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
