apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "offramp.metadata" (list . "release") | nindent 2 }}
{{- /*
`helm template` prints hooks among the other objects, and kubectl would run this one at once. A lookup answers only
when Helm talks to a cluster, and so will also run the hook at the right time. Helm keeps its own state in Secrets,
so it may always list them.
*/}}
{{- $jobs := list }}
{{- if or .Values.alwaysRenderUninstallHook (lookup "v1" "Secret" .Release.Namespace "") }}
{{- $jobs = append $jobs "uninstall" }}
{{- end }}
{{- if .Values.released }}
{{- $jobs = append $jobs "release" }}
{{- end }}
{{- range $name := $jobs }}
---
# Without this, offramp's hooks would hold every deletion after it is gone.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "offramp.metadata" (list $ $name) | nindent 2 }}
  {{- if eq $name "uninstall" }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  {{- end }}
spec:
  backoffLimit: 4
  template:
    metadata:
      {{- include "offramp.podMetadata" (list $ $name dict) | nindent 6 }}
    spec:
      serviceAccountName: offramp-release
      restartPolicy: Never
      {{- include "offramp.pod" (list $ dict) | nindent 6 }}
      {{- with $.Values.extraVolumes }}
      volumes: {{ toJson . }}
      {{- end }}
      containers:
        {{- range $index, $namespace := $.Values.namespaces | default (list "") }}
        - name: release-{{ $index }}
          {{- include "offramp.container" $ | nindent 10 }}
          command: [kubectl-offramp]
          args:
            - release
            - --all
            {{- with $namespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- with $.Values.clusterSelector }}
            - {{ printf "--selector=%s" . | quote }}
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 1Gi}
          {{- with $.Values.extraVolumeMounts }}
          volumeMounts: {{ toJson . }}
          {{- end }}
        {{- end }}
{{- end }}
