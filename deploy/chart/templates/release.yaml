apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "offramp.metadata" (list . "release") | nindent 2 }}
{{- /*
`helm template` prints hooks among the other objects, and kubectl would run this one at once. A lookup answers only
when Helm talks to a cluster, which keeps the hook out of an offline rendering. Helm keeps its own state in Secrets,
so it may always list them. A dry run on the server talks to the cluster too, so the Job checks again when it runs.
*/}}
{{- $jobs := list }}
{{- $record := printf "sh.helm.release.v1.%s.v%d" .Release.Name (int .Release.Revision) }}
{{- if .Values.alwaysRenderUninstallHook }}
{{- $jobs = append $jobs "uninstall" }}
{{- else if lookup "v1" "Secret" .Release.Namespace "" }}
{{- $jobs = append $jobs "uninstall" }}
{{- $readRecord := dict "apiGroups" (list "") "resources" (list "secrets") "resourceNames" (list $record) "verbs" (list "get") }}
{{- $rules := append (.Files.Get "rights.yaml" | fromYaml).release.uninstall $readRecord }}
{{- include "offramp.grant" (list . "release" "-uninstall" (list .Release.Namespace) $rules) }}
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
            - --own-namespace={{ $.Release.Namespace }}
            {{- with $namespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- with $.Values.clusterSelector | default "" | trim }}
            - {{ printf "--selector=%s" . | quote }}
            {{- end }}
            {{- if and (eq $name "uninstall") (not $.Values.alwaysRenderUninstallHook) }}
            - --if-uninstalling={{ $.Release.Namespace }}/{{ $record }}
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 1Gi}
          {{- with $.Values.extraVolumeMounts }}
          volumeMounts: {{ toJson . }}
          {{- end }}
        {{- end }}
{{- end }}
