{{- $services := include "offramp.services" . | fromYaml }}
{{- range $name, $_ := include "offramp.programs" . | fromYaml }}
{{- $id := list $ $name }}
---
# Headless, so that clients see every replica.
apiVersion: v1
kind: Service
metadata:
  {{- include "offramp.metadata" $id | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "offramp.selector" $id | nindent 4 }}
  ports:
    - {name: admin, port: 7480}
    {{- if hasKey $services $name }}
    - {name: grpc, port: 7400, appProtocol: grpc}
    {{- end }}
{{- if $.Values.networkPolicy.enabled }}
---
# Egress stays open: workload clusters and AWS may be anywhere.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "offramp.metadata" $id | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "offramp.selector" $id | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7480}]
      from: {{ toJson $.Values.networkPolicy.scrapers }}
    {{- if hasKey $services $name }}
    - ports: [{port: 7400}]
      from:
        - podSelector:
            matchLabels:
              {{- include "offramp.selector" (list $ "orchestrator") | nindent 14 }}
        {{- range $.Values.networkPolicy.callers }}
        - {{ toJson . }}
        {{- end }}
    {{- end }}
{{- end }}
{{- end }}
