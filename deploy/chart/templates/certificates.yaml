{{- /*
Keys are made in the cluster and never by a template, so that the rendered chart is the same every time and can be
kept in Git.
*/}}
{{- $secret := include "offramp.tlsSecret" . }}
{{- $makesSecret := not (or .Values.tls.existingSecret .Values.tls.certManager.enabled) }}

{{- define "offramp.certificatesJob" -}}
# With cert-manager, the Secret may come a while after the Job.
backoffLimit: 10
template:
  metadata:
    {{- include "offramp.podMetadata" (list . "certificates" dict) | nindent 4 }}
  spec:
    serviceAccountName: offramp-certificates
    restartPolicy: OnFailure
    {{- include "offramp.pod" (list . dict) | nindent 4 }}
    {{- with .Values.extraVolumes }}
    volumes: {{ toJson . }}
    {{- end }}
    containers:
      - name: certificates
        {{- include "offramp.container" . | nindent 8 }}
        command: [kubectl-offramp]
        args:
          - certificates
          - --namespace={{ .Release.Namespace }}
          {{- if or .Values.tls.existingSecret .Values.tls.certManager.enabled }}
          - --from-secret={{ include "offramp.tlsSecret" . }}
          {{- end }}
        resources:
          requests: {cpu: 10m, memory: 32Mi}
          limits: {memory: 128Mi}
        {{- with .Values.extraVolumeMounts }}
        volumeMounts: {{ toJson . }}
        {{- end }}
{{- end }}
{{- $job := include "offramp.certificatesJob" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "offramp.metadata" (list . "certificates") | nindent 2 }}
{{- $rules := (.Files.Get "rights.yaml" | fromYaml).certificates.home }}
{{- $secrets := dict "apiGroups" (list "") "resources" (list "secrets") }}
{{- $rules = append $rules (merge (dict "resourceNames" (list $secret) "verbs" (list "get")) $secrets) }}
{{- if $makesSecret }}
{{- $rules = append $rules (merge (dict "verbs" (list "create")) $secrets) }}
{{- end }}
{{- include "offramp.grant" (list . "certificates" "-home" (list .Release.Namespace) $rules) }}
---
# A Job cannot be changed, so a changed one gets another name.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "offramp.metadata" (list . (printf "certificates-%s" (sha256sum $job | trunc 8))) | nindent 2 }}
spec:
  {{- $job | nindent 2 }}
---
# Publishes an authority that somebody has changed, and puts back what was deleted.
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "offramp.metadata" (list . "certificates") | nindent 2 }}
spec:
  schedule: "17 * * * *"
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 0
  jobTemplate:
    spec:
      {{- $job | nindent 6 }}

{{- /*
Chart 0.1.0 rendered the Secret and the ConfigMap itself. Helm deletes what a chart stops rendering, and callers
would lose their authority. So a release that owns them goes on rendering them as they are.
*/}}
{{- range $kind, $name := dict "Secret" "tls" "ConfigMap" "ca" }}
{{- $existing := lookup "v1" $kind $.Release.Namespace (print "offramp-" $name) }}
{{- $owner := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $existing }}
{{- if and $makesSecret (eq $owner $.Release.Name) }}
---
apiVersion: v1
kind: {{ $kind }}
{{- with $existing.type }}
type: {{ . }}
{{- end }}
metadata:
  {{- include "offramp.metadata" (list $ $name) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
data: {{ toJson $existing.data }}
{{- end }}
{{- end }}
