{{- /* After `helm upgrade --reuse-values` the value may be nil. A duration with no digit but 0 means never. */}}
{{- $after := .Values.orchestrator.leaderlessFallbackAfter }}
{{- $after = ternary "10m" (toString $after) (kindIs "invalid" $after) }}
{{- if and (regexMatch "[1-9]" $after) (regexMatch "[1-9]" (toString .Values.orchestrator.fallbackAfter)) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "offramp.metadata" (list . "fall-back") | nindent 2 }}
{{- $rights := get (.Files.Get "rights.yaml" | fromYaml) "fall-back" }}
{{- include "offramp.grant" (list . "fall-back" "" .Values.namespaces $rights.fleet) }}
{{- include "offramp.grant" (list . "fall-back" "-home" (list .Release.Namespace) $rights.home) }}
---
# Without this, offramp's hooks would hold every deletion for as long as no orchestrator runs.
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "offramp.metadata" (list . "fall-back") | nindent 2 }}
spec:
  schedule: "*/5 * * * *"
  # A run that is stuck, as on a dead Node, must not keep the next from starting.
  concurrencyPolicy: Replace
  # Its log says what it did.
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        metadata:
          {{- include "offramp.podMetadata" (list . "fall-back" dict) | nindent 10 }}
        spec:
          serviceAccountName: offramp-fall-back
          restartPolicy: Never
          {{- include "offramp.pod" (list . dict) | nindent 10 }}
          {{- with .Values.extraVolumes }}
          volumes: {{ toJson . }}
          {{- end }}
          containers:
            - name: fall-back
              {{- include "offramp.container" . | nindent 14 }}
              command: [kubectl-offramp]
              args:
                - fall-back
                - --namespace={{ .Release.Namespace }}
                - --after={{ $after }}
              resources:
                requests: {cpu: 10m, memory: 32Mi}
                limits: {memory: 1Gi}
              {{- with .Values.extraVolumeMounts }}
              volumeMounts: {{ toJson . }}
              {{- end }}
{{- end }}
