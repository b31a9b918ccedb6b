apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "offramp.metadata" (list . "release") | nindent 2 }}
{{- range $name := ternary (list "uninstall" "release") (list "uninstall") .Values.released }}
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
    spec:
      serviceAccountName: offramp-release
      restartPolicy: Never
      {{- include "offramp.pod" $ | nindent 6 }}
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
        {{- end }}
{{- end }}
