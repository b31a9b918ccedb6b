{{- if .Values.tls.existingSecret }}
{{- else if .Values.tls.certManager.enabled }}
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
  dnsNames: {{ include "offramp.dnsNames" . }}
  issuerRef: {{ .Values.tls.certManager.issuerRef | default (dict "name" "offramp-authority") | toJson }}
{{- else }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace "offramp-tls").data }}
{{- if not $data }}
{{- $authority := genCA "offramp" 3650 }}
{{- $leaf := genSignedCert "offramp-services" (list "127.0.0.1") (include "offramp.dnsNames" . | fromJsonArray) 3650 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "offramp.metadata" (list . "tls") | nindent 2 }}
data: {{ toJson $data }}
---
# For callers, who must not read the key.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "offramp.metadata" (list . "ca") | nindent 2 }}
data:
  ca.crt: {{ get $data "ca.crt" | b64dec | quote }}
{{- end }}
