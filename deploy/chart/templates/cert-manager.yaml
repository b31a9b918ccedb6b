{{- if and .Values.tls.certManager.enabled (not .Values.tls.existingSecret) }}
{{- if not .Values.tls.certManager.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "offramp.metadata" (list . "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "offramp.metadata" (list . "authority") | nindent 2 }}
spec:
  isCA: true
  commonName: offramp
  duration: 87600h
  secretName: offramp-authority
  issuerRef: {name: offramp-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "offramp.metadata" (list . "authority") | nindent 2 }}
spec:
  ca: {secretName: offramp-authority}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "offramp.metadata" (list . "tls") | nindent 2 }}
spec:
  secretName: offramp-tls
  dnsNames:
    # For kubectl port-forward.
    - localhost
    {{- range list "drain" "node-deletion" "scale-planner" "infra-teardown" }}
    - offramp-{{ . }}
    - offramp-{{ . }}.{{ $.Release.Namespace }}
    - offramp-{{ . }}.{{ $.Release.Namespace }}.svc
    {{- end }}
  issuerRef: {{ .Values.tls.certManager.issuerRef | default (dict "name" "offramp-authority") | toJson }}
{{- end }}
